# Sourced by the other scripts: makes a virtual environment, installs into it, and activates it.
# That is .venv in the checkout. PYTHON=python3.15 gets .venv-3.15, and VENV names any other place.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
if [ -n "${PYTHON:-}" ]; then
    venv+=-$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
fi
venv=${VENV:-$venv}
# pip compiles no bytecode here, which saves a minute. So Python must keep what it compiles itself.
unset PYTHONDONTWRITEBYTECODE

install() {
    local stamp="$venv/installed$1"
    if [ ! -x "$venv/bin/python" ]; then
        local python=${PYTHON:-python$(cat "$root/.python-version")}
        [ -n "${PYTHON:-}" ] || command -v "$python" >/dev/null || python=python3
        "$python" -m venv "$venv"
        echo '*' >"$venv/.gitignore"
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing torchslim$1 into $venv" >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root$1"
        cp "$root/pyproject.toml" "$stamp"
    fi
    export PATH="$venv/bin:$PATH"
}
