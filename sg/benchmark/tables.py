"""The benchmark's results as Markdown."""

from typing import Any

from sg.benchmark.contenders import PEER, PLAIN


def table(entry: dict[str, Any]) -> str:
    results = entry["results"]
    base = next((name for name in (PEER, PLAIN) if name in results), next(iter(results)))
    lines = [
        f"### {entry['title']}, batch {entry['batch_size']}",
        "",
        f"| | ms a step | spread | speed over {base} | peak MB |",
        "|---|---:|---:|---:|---:|",
    ]
    for name, result in results.items():
        executor = result.get("engine", {}).get("executor", {}).get("name")
        label = f"{name} ({executor})" if executor and executor not in name else name
        memory = "" if result["peak_bytes"] is None else f"{result['peak_bytes'] / 1e6:.1f}"
        speed = results[base]["median_ms"] / result["median_ms"]
        times = f"{result['median_ms']:.2f} | {result['interquartile_ms']:.2f}"
        lines.append(f"| {label} | {times} | {speed:.2f} | {memory} |")
    if limit := entry.get("limit_ms"):
        lines.append(
            f"| arithmetic limit, fp32 | {limit:.2f} | | {results[base]['median_ms'] / limit:.2f} | |"
        )
    if checks := entry.get("checks"):
        failed = [name for name, check in checks.items() if not check["passed"]]
        gap = max(check["largest_relative_gap"] for check in checks.values())
        verdict = f"FAILED for {'; '.join(failed)}" if failed else "passed"
        lines += ["", f"Check against the reference: {verdict} (largest relative gap in the loss {gap:.0e})."]
    return "\n".join(lines) + "\n"
