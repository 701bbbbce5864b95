#!/usr/bin/env bash
# The paper's four datasets at its published settings. Arguments go to make, as in ./run_all.sh JOBS=8 LAUNCH="srun -n1 -N1 --exact --gpus=1"
set -euo pipefail
cd "$(dirname "$0")"

cat <<'TEXT'
This runs every experiment on ML-1M, ML-20M, Steam and Beauty at PROFILE=paper.
It wants a GPU: it trains hundreds of models, for up to 1,000 epochs each. On a CPU, run `make all DATASETS=ml-1m`.
It downloads whichever of these DATA_DIR (default: downloads/) lacks:
  ml-1m.zip and ml-20m.zip    from files.grouplens.org, for research use only
  steam_reviews.json.gz       from cseweb.ucsd.edu, 1.3 GB
  ratings_Beauty.csv          from snap.stanford.edu
Output is also appended to run_all.log. If it is stopped, run it again to carry on.
TEXT
exec make all DATASETS="ml-1m ml-20m steam beauty" PROFILE=paper "$@" > >(tee -a run_all.log) 2>&1
