# Sourced by the other scripts: makes .venv in the checkout, installs into it, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

install() {
    local stamp="$root/.venv/installed$1"
    [ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing torchslim$1 into $root/.venv" >&2
        "$root/.venv/bin/python" -m pip install --quiet --editable "$root$1"
        cp "$root/pyproject.toml" "$stamp"
    fi
    export PATH="$root/.venv/bin:$PATH"
}
