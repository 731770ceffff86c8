"""`python benchmarks [NAME [ARGUMENT...]]` runs one benchmark, or all in turn."""

import subprocess
import sys
from pathlib import Path

NAMES = (
    "speed",
    "closeness_verdicts",
    "real_assertions",
    "bug_hunt",
    "rounding_verdicts",
    "drawn_inputs",
    "rms_norms",
    "audit_suites",
    "builtin_gradients",
    "gradient_verdicts",
    "composed_verdicts",
    "op_db_verdicts",
    "op_suites",
    "sequence_faults",
    "sequence_hub",
    "rank_faults",
    "quantizer_faults",
    "contract_faults",
    "contract_alarms",
    "nan_origins",
    "wrong_layers",
)

if sys.argv[1:] and sys.argv[1] not in NAMES:
    sys.exit(f"usage: python benchmarks [{' | '.join(NAMES)}]")
for name in sys.argv[1:2] or NAMES:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[2:]], check=True)
