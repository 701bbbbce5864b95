#!/usr/bin/env bash
# Mark a log, train RecTools' SASRec on it and on the clean log, and check both:  examples/rectools.sh ml-100k/u.data
# The key is seeded so that the example repeats. For real use, leave --seed out.
set -euo pipefail
log=$(realpath "${1:?usage: examples/rectools.sh path/to/u.data}")
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python} peer_python=${PEER:-.peer/bin/python} out=${OUT:-out}/rectools
[ -n "${PYTHON:-}" ] || make .venv/installed
[ -n "${PEER:-}" ] || make .peer/installed

"$python" data.py prepare "$log" --out "$out/clean.npz"
"$python" train.py --data "$out/clean.npz" --out "$out/oracle.pt"
"$python" aow.py generate --oracle "$out/oracle.pt" --scheme spread --seed 0 --force --out "$out/example.key"
"$python" inject.py "$log" --key "$out/example.key" --out "$out/injected.data"
"$python" verify.py --key "$out/example.key" --write-queries "$out/queries.jsonl"
for seed in ${SEEDS:-0 1 2}; do
  for copy in "$log" "$out/injected.data"; do
    "$peer_python" examples/rectools_sasrec.py "$copy" --seed "$seed" --ignore-users "$out/injected.data.users" \
      --queries "$out/queries.jsonl" --lists "$out/lists.jsonl"
    "$python" verify.py --key "$out/example.key" --lists "$out/lists.jsonl" || [ $? = 1 ]  # 1 is "not detected"
  done
done
