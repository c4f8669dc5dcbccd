//! Writes down what a value shows a serializer and its JSON hides: which lists have no order, and
//! which types its parts have.

use std::any::type_name;

use serde::{Serialize, Serializer, ser};
use serde_json::{Error, Result};

/// How much of a value is written down.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum View {
    /// What `serde_json` writes, with sets and maps sorted.
    Json,
    /// Also each `Some` and each type's name, with nothing sorted.
    Typed,
    /// As `Typed`, with every list and map sorted, since a set may be written as a plain list.
    Sorted,
    /// As `Sorted`, without numbers and texts.
    Outline,
}

pub(crate) struct Shape {
    view: View,
    pub text: Vec<u8>,
    /// Whether a collection that has no order had several items.
    pub has_set: bool,
    /// Whether a float was NaN or infinite, which JSON has as `null`.
    pub has_nan: bool,
    /// Whether a `Some` held what JSON has as `null`. Only [`View::Json`] tells.
    pub has_some_null: bool,
}

impl Shape {
    /// `value` must be one that `serde_json` can write.
    pub fn of(value: &(impl Serialize + ?Sized), view: View) -> Result<Self> {
        let text = Vec::with_capacity(128);
        let mut shape = Self { view, text, has_set: false, has_nan: false, has_some_null: false };
        value.serialize(&mut shape)?;
        Ok(shape)
    }

    fn push(&mut self, text: &str) {
        self.text.extend_from_slice(text.as_bytes());
    }

    fn label(&mut self, name: &str) {
        if self.view != View::Json {
            self.push(name);
            self.push(" ");
        }
    }

    fn leaf<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.label(type_name::<T>());
        if self.view == View::Outline { Ok(()) } else { self.json(value) }
    }

    fn json(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        serde_json::to_writer(&mut self.text, value)
    }

    fn open_variant(&mut self, name: &str, variant: &str) -> Result<()> {
        self.label(name);
        self.push("{");
        self.json(variant).map(|()| self.push(":"))
    }

    fn open(&mut self, open: &str, close: &'static str) -> Parts<'_> {
        self.push(open);
        Parts { start: self.text.len(), ends: None, close, shape: self }
    }

    fn open_collection(&mut self, open: &str, close: &'static str, is_set: bool) -> Parts<'_> {
        let is_sorted = if self.view == View::Json { is_set } else { self.view != View::Typed };
        Parts { ends: is_sorted.then(Vec::new), ..self.open(open, close) }
    }
}

/// Whether an iterator of this type walks a hash table or a heap.
fn has_no_order(iterator: &str) -> bool {
    const MODULES: [&str; 3] =
        ["std::collections::hash::", "hashbrown::", "alloc::collections::binary_heap::"];
    const ADAPTERS: [&str; 5] = ["::Map", "::Cloned", "::Copied", "::Filter", "::FilterMap"];
    let Some((path, inner)) = iterator.split_once('<') else { return false };
    if path.starts_with("core::iter::") && ADAPTERS.iter().any(|name| path.ends_with(name)) {
        return has_no_order(inner);
    }
    MODULES.iter().any(|module| path.starts_with(module))
}

macro_rules! leaves {
    ($($name:ident($kind:ty))*) => {$(
        fn $name(self, value: $kind) -> Result<()> {
            self.leaf(&value)
        }
    )*};
}

impl<'a> Serializer for &'a mut Shape {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Parts<'a>;
    type SerializeTuple = Parts<'a>;
    type SerializeTupleStruct = Parts<'a>;
    type SerializeTupleVariant = Parts<'a>;
    type SerializeMap = Parts<'a>;
    type SerializeStruct = Parts<'a>;
    type SerializeStructVariant = Parts<'a>;

    leaves! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_i128(i128) serialize_u128(u128)
    }

    fn serialize_f32(self, value: f32) -> Result<()> {
        self.has_nan |= !value.is_finite();
        self.leaf(&value)
    }

    fn serialize_f64(self, value: f64) -> Result<()> {
        self.has_nan |= !value.is_finite();
        self.leaf(&value)
    }

    fn serialize_none(self) -> Result<()> {
        self.serialize_unit_struct("None")
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        let start = self.text.len();
        self.serialize_newtype_struct("Some", value)?;
        self.has_some_null |= self.text[start..] == *b"null";
        Ok(())
    }

    fn serialize_unit(self) -> Result<()> {
        self.json(&())
    }

    fn serialize_unit_struct(self, name: &str) -> Result<()> {
        self.label(name);
        self.json(&())
    }

    fn serialize_unit_variant(self, name: &str, _: u32, variant: &str) -> Result<()> {
        self.label(name);
        self.json(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result<()> {
        self.label(name);
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(
        self,
        name: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result<()>
    where
        T: Serialize + ?Sized,
    {
        self.open_variant(name, variant)?;
        value.serialize(&mut *self).map(|()| self.push("}"))
    }

    /// The iterator's type is all that tells a set from a list.
    fn collect_seq<I: IntoIterator>(self, items: I) -> Result<()>
    where
        I::Item: Serialize,
    {
        let mut parts = self.open_collection("[", "]", has_no_order(type_name::<I::IntoIter>()));
        items.into_iter().try_for_each(|item| parts.item(&item))?;
        parts.shape.has_set |= parts.ends.as_ref().is_some_and(|ends| ends.len() > 1);
        parts.close()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts<'a>> {
        Ok(self.open_collection("[", "]", false))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts<'a>> {
        Ok(self.open_collection("{", "}", true))
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts<'a>> {
        self.serialize_tuple_struct("", 0)
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Result<Parts<'a>> {
        self.label(name);
        Ok(self.open("[", "]"))
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Parts<'a>> {
        self.open_variant(name, variant)?;
        Ok(self.open("[", "]}"))
    }

    fn serialize_struct(self, name: &str, _: usize) -> Result<Parts<'a>> {
        self.label(name);
        Ok(if name.starts_with(RAW) { self.open("", "") } else { self.open("{", "}") })
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Result<Parts<'a>> {
        self.open_variant(name, variant)?;
        Ok(self.open("{", "}}"))
    }
}

/// Raw JSON and exact numbers come as a struct with one field. Both their names start with this.
const RAW: &str = "$serde_json::private::";

/// A list or an object that is being written. Until it closes, a comma follows each part.
pub(crate) struct Parts<'a> {
    shape: &'a mut Shape,
    start: usize,
    /// Where each part ends, if they are to be sorted.
    ends: Option<Vec<usize>>,
    close: &'static str,
}

impl Parts<'_> {
    fn item(&mut self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        value.serialize(&mut *self.shape)?;
        self.shape.push(",");
        if let Some(ends) = &mut self.ends {
            ends.push(self.shape.text.len());
        }
        Ok(())
    }

    fn key(&mut self, key: &(impl Serialize + ?Sized)) -> Result<()> {
        let start = self.shape.text.len();
        key.serialize(&mut *self.shape)?;
        if self.shape.text.get(start) != Some(&b'"') {
            self.shape.text.insert(start, b'"');
            self.shape.push("\"");
        }
        self.shape.push(":");
        Ok(())
    }

    fn field(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        if name.starts_with(RAW) {
            let raw = serde_json::to_value(value)?;
            self.shape.push(raw.as_str().unwrap_or_default());
            self.shape.push(",");
            return Ok(());
        }
        self.shape.json(name)?;
        self.shape.push(":");
        self.item(value)
    }

    fn close(self) -> Result<()> {
        let text = &mut self.shape.text;
        if let Some(ends) = self.ends.filter(|ends| ends.len() > 1) {
            let starts = std::iter::once(&self.start).chain(&ends);
            let mut parts = Vec::from_iter(starts.zip(&ends).map(|(&from, &to)| &text[from..to]));
            parts.sort_unstable();
            let sorted = parts.concat();
            text[self.start..].copy_from_slice(&sorted);
        }
        if text.len() > self.start {
            text.pop();
        }
        self.shape.push(self.close);
        Ok(())
    }
}

macro_rules! compounds {
    ($($kind:ident: $($method:ident($($name:ident)?) => $own:ident),*;)*) => {$(
        impl ser::$kind for Parts<'_> {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? value: &T) -> Result<()> {
                self.$own($($name,)? value)
            })*

            fn end(self) -> Result<()> {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq: serialize_element() => item;
    SerializeTuple: serialize_element() => item;
    SerializeTupleStruct: serialize_field() => item;
    SerializeTupleVariant: serialize_field() => item;
    SerializeMap: serialize_key() => key, serialize_value() => item;
    SerializeStruct: serialize_field(name) => field;
    SerializeStructVariant: serialize_field(name) => field;
}
