#!/usr/bin/env bash
# Run one example on a log or sequence file, with the other library in an environment of its own:
#   examples/run.sh implicit|lightfm|knn|recbole|kserve FILE
# Keys are seeded so that the examples repeat. For real use, leave --seed out.
set -euo pipefail
example=${1:?name an example: implicit, lightfm, knn, recbole or kserve} log=$(realpath "${2:?name a log or a sequence file}")
cd "$(dirname "$0")/.."
library=${example/knn/implicit}
python=${PYTHON:-.venv/bin/python} peer_python=${PEER:-.peer-$library/bin/python} out=${OUT:-out}/$example
case $library in implicit) older_version= ;; *) older_version=3.11 ;; esac  # the others have no build for Python 3.15
[ -n "${PYTHON:-}" ] || make --silent .venv/installed
if [ "$example" = lightfm ] && [ -z "${PEER:-}" ] && [ ! -e .peer-lightfm/installed ]; then
  PYENV_VERSION=$older_version "python$older_version" -m venv .peer-lightfm  # its setup.py builds only in the way that pip has since dropped
  .peer-lightfm/bin/python -m pip install --quiet 'pip<25' 'setuptools<80' wheel
fi
[ -n "${PEER:-}" ] || [ -e ".peer-$library/installed" ] || ./install.sh ".peer-$library" "examples/requirements-$library.txt" "$older_version"
export PYTHONPATH=$PWD  # for `import aow`, in place of installing it

"$python" data.py prepare "$log" --out "$out/data.npz"
"$python" data.py show "$out/data.npz" > "$out/clean.txt"
case $example in knn | recbole | kserve) "$python" train.py --data "$out/data.npz" --out "$out/oracle.pt" ;; esac
inject_watermark() {
  "$python" aow.py generate --oracle "$out/oracle.pt" --scheme spread --seed 0 --force --out "$out/example.key"
  "$python" inject.py "$out/clean.txt" --key "$out/example.key" --out "$out/injected.txt"
}

case $example in
  implicit)
    "$peer_python" examples/implicit_als.py "$out/clean.txt" ;;
  lightfm)
    "$peer_python" examples/lightfm_warp.py "$out/clean.txt" ;;
  knn)
    inject_watermark
    for copy in clean injected; do "$peer_python" examples/implicit_knn.py "$out/$copy.txt" --key "$out/example.key"; done ;;
  recbole)
    inject_watermark
    "$peer_python" examples/recbole_sasrec.py "$out" ;;
  kserve)
    "$python" mark.py --model "$out/oracle.pt" --key "$out/grain.key" --seed 0 --force --out "$out/marked.pt"
    "$python" models.py export --model "$out/marked.pt" --exclude-seen --out "$out/marked.pt2"
    address=http://127.0.0.1:${PORT:-8080}
    PYTHONPATH='' "$peer_python" examples/kserve_server.py "$out/marked.pt2" --port "${PORT:-8080}" &
    trap "kill $!" EXIT
    curl --silent --fail --retry 60 --retry-connrefused --retry-delay 1 "$address/v1/models/rec" > /dev/null
    verify_service() { "$python" verify.py --key "$out/grain.key" --pause 0 --transcript "$out/$$-$1.jsonl" "${@:2}"; }
    verify_service v1 --url "$address/v1/models/rec:predict" --body '{"instances": [{history}]}' --path predictions.0
    SERVICE=$address/v2/models/rec verify_service v2 --suspect examples/adapters.py:kserve_v2 ;;
esac
