"""The command. As `python -m graphs.check`, it also runs from a checkout that is not installed."""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from graphs.check import plan, report
from graphs.check.processes import Died, Processes
from rollgraph.process.children import temp_root

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {
    # Nothing leaves this machine.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # as in a replica
}


def main() -> int:
    flags = _flags()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs = Path(tempfile.mkdtemp(prefix="rollgraph-check-logs-"))
    with tempfile.TemporaryDirectory(prefix="check-", dir=temp_root()) as scratch:
        # What a killed engine leaves behind goes with the rest.
        os.environ.update(ENVIRONMENT, TMPDIR=scratch)
        try:
            passed = _run(flags, Processes(logs, flags.timeout), Path(scratch))
        except Died as error:
            print(f"error: the device cannot be examined: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
    if passed:
        shutil.rmtree(logs)
    else:
        print(f"The engines' logs are in {logs}", file=sys.stderr)
    return 0 if passed else 1


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("rollgraph check")
    parser.add_argument("--backend", action="append", choices=plan.LIBRARIES)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--timeout", type=float, default=600)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    if missing := set(flags.backend or ()) - set(plan.installed()):
        parser.error(f"{min(missing)} is not installed")
    if not flags.timeout > 0:
        parser.error("--timeout must be over 0")
    return flags


def _run(flags: argparse.Namespace, processes: Processes, scratch: Path) -> bool:
    start = time.monotonic()
    table = sys.stderr if flags.json else sys.stdout
    backends = list(dict.fromkeys(flags.backend or plan.installed()))
    run = plan.Plan(processes, scratch, backends, flags.small)
    head = report.line("backend", "model", "dtype", "check", "result", "detail")
    print(f"{run.machine}\n\n{head}", file=table, flush=True)
    findings, rows = [], []
    for case, found in run.rows():
        cells = case.backend, case.model, case.dtype, found.check, found.outcome, found.detail
        print(report.line(*cells), file=table, flush=True)
        findings.append(found)
        rows.append(asdict(case) | asdict(found))
    seconds = time.monotonic() - start
    print(f"\n{report.summary(findings, seconds)}", file=table)
    passed = all(found.outcome != "FAILED" for found in findings)
    if flags.json:
        whole = {"ok": passed, "seconds": seconds, "machine": asdict(run.machine), "rows": rows}
        print(json.dumps(whole, indent=2))
    return passed


if __name__ == "__main__":
    sys.exit(main())
