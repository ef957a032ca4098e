# The set-up that scripts/demo and scripts/test share. Source it from the repository's root.

venv=${VENV:-.venv}

say() { printf '==> %s\n' "$*" >&2; }
fail() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_system WHAT PACKAGE [MANAGER=PACKAGE ...]; the pairs are for managers that have another name for it.
install_system() {
    local what=$1 package=$2 manager pair
    shift 2
    for manager in apt-get dnf apk pacman brew ""; do
        if have "$manager"; then break; fi
    done
    if [ -z "$manager" ]; then
        say "$what is missing, and so are apt, dnf, apk, pacman and brew. Install it, then run this again."
        return 1
    fi
    for pair in "$@"; do
        if [ "${pair%%=*}" = "$manager" ]; then package=${pair#*=}; fi
    done
    say "$what is missing. Installing $package with $manager."
    case $manager in
        apt-get)
            if [[ $package == *-server || $package == postgresql || $package == nginx ]]; then
                say "That package may start a system service, which nothing here uses." \
                    "To stop it: sudo systemctl disable --now $package"
            fi
            as_root apt-get update -q || say "Some package lists could not be updated."
            as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "$package"
            ;;
        dnf) as_root dnf install -y "$package" ;;
        apk) as_root apk add "$package" ;;
        pacman) as_root pacman -S --needed --noconfirm "$package" ;;
        brew) brew install "$package" ;;
    esac || { say "Could not install $package. Install $what yourself, then run this again."; return 1; }
}

need_redis() {
    if [ -n "${REDIS_SERVER:-}" ]; then
        have "$REDIS_SERVER" || fail "REDIS_SERVER is $REDIS_SERVER, which is not a program."
    elif ! have redis-server && ! have valkey-server; then
        install_system "A Redis server" redis apt-get=redis-server pacman=valkey
    fi
}

make_venv() {
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "$python is not Python 3.10 or later. Set PYTHON to one that is."
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then  # Debian packages these apart
        install_system "Python's venv module" "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
    fi
    say "Making a virtual environment in $venv"
    if [ -e "$venv/installed-package" ]; then rm -rf "$venv"; fi  # one that someone else made is only added to
    "$python" -m venv "$venv"
}

# use_venv [GROUP ...]: put the virtual environment first on PATH, with this package and those dependency groups in it.
use_venv() {
    local part
    "$venv/bin/pip" --version >/dev/null 2>&1 || make_venv  # also if it is half made, or the checkout has moved
    export PATH="$PWD/$venv/bin:$PATH"
    for part in package "$@"; do
        if cmp -s pyproject.toml "$venv/installed-$part"; then continue; fi
        if [ "$part" = package ]; then
            say "Installing celery_lockable into $venv"
            pip install --quiet --editable .
        else
            say "Installing the $part tools into $venv"
            pip install --quiet "pip>=25.1"  # the first with --group
            pip install --quiet --group "$part" || return
        fi
        cp pyproject.toml "$venv/installed-$part"
    done
}
