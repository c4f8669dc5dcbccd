# Sourced by the scripts beside it: installs the programs that the tests and benchmarks start.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

# As root, PostgreSQL runs as another user, who must be able to read it.
if [ "$(id -u)" = 0 ]; then cache=/var/cache; else cache=${XDG_CACHE_HOME:-$HOME/.cache}; fi
tools=${IDEMPOTENT_TOOLS:-$cache/idempotent}

has() { command -v "$1" >/dev/null; }

# from_debian PACKAGE
from_debian() {
    local sudo=
    has apt-get || return 1
    [ "$(id -u)" = 0 ] || { has sudo && sudo=sudo; } || return 1
    echo "Installing $1 with apt-get" >&2
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >/dev/null
}

# from_conda_forge FOLDER PROGRAM PACKAGE...: succeeds once $tools/FOLDER/PROGRAM is there.
from_conda_forge() {
    local folder=$tools/$1 program=$2 conda
    shift 2
    [ ! -x "$folder/$program" ] || return 0
    conda=$(command -v micromamba || command -v mamba || command -v conda) || return 1
    echo "Installing $* from conda-forge in $folder" >&2
    "$conda" create -q -y -p "$folder" --override-channels -c conda-forge "$@" >&2
}

missing() {
    echo "$1 is missing, and could not be installed. Install $2, then run this again." >&2
    exit 1
}

need_redis() {
    has redis-server || from_debian redis-server ||
        { from_conda_forge redis bin/redis-server redis-server && PATH=$tools/redis/bin:$PATH; } ||
        missing redis-server "Redis 6.2 or later, built with TLS (on macOS: brew install redis)"
}

need_twemproxy() {
    PATH=$PATH:/usr/sbin
    has nutcracker || from_debian nutcracker
}

need_mariadb() {
    PATH=$PATH:/usr/sbin
    has mariadbd || from_debian mariadb-server
}

# It gives one process a hosts file of its own.
need_nss_wrapper() {
    compgen -G '/usr/lib/*/libnss_wrapper.so' >/dev/null || from_debian libnss-wrapper
}

need_chromium() {
    has chromedriver || from_debian chromium-driver
}

# Debian keeps the server's programs off the PATH.
find_postgres() {
    local folder
    for folder in /usr/lib/postgresql/*/bin; do
        [ ! -x "$folder/initdb" ] || PATH=$folder:$PATH
    done
    has initdb && has postgres
}

need_postgres() {
    find_postgres || { from_debian postgresql && find_postgres; } ||
        { from_conda_forge postgres bin/initdb postgresql && PATH=$tools/postgres/bin:$PATH; } ||
        missing PostgreSQL "it, with initdb on the PATH (on macOS: brew install postgresql)"
}

need_dotnet() {
    export DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 DOTNET_NOLOGO=1
    if has dotnet && dotnet --list-sdks | grep -q '^10\.'; then return; fi
    from_conda_forge dotnet lib/dotnet/dotnet dotnet-sdk=10.0.100 dotnet-aspnetcore=10.0.0 ||
        missing .NET "the .NET 10 SDK, or micromamba"
    export DOTNET_ROOT=$tools/dotnet/lib/dotnet
    PATH=$DOTNET_ROOT:$PATH
}

# The latest release, which runs beside this code during a deploy.
release=abb731c

# Unpacks the latest release from git's history into target/released.
unpack_release() {
    [ ! -f "target/released/$release" ] || return 0
    git cat-file -e "$release" 2>/dev/null || return 1
    rm -rf target/released && mkdir -p target/released
    git archive "$release" | tar -xC target/released && touch "target/released/$release"
}
