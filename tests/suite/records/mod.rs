//! What lies between the engine and a store: encryption, the index, the move and old formats.

mod encryption;
mod index;
mod moving;
mod released;
