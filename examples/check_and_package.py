"""What a release script does: checks a config, reads its plan, and packages it into `./deploy`.

python examples/check_and_package.py CONFIG
"""

import sys

from foredraft import check_config, load_config, make_plan, package


def main(path: str) -> None:
    findings = check_config(path)
    for found in findings:
        print(f"line {found.line}: {found.severity}: {found.message}")
    if any(found.severity == "error" for found in findings):
        sys.exit(1)

    config = load_config(path)
    plan = make_plan(config)
    if plan.memory:
        print(f"on `{plan.backend}`, the KV cache holds {plan.memory.kv_tokens:,} tokens")
    print("wrote", package(config, "kubernetes", "deploy"))


if __name__ == "__main__":
    main(sys.argv[1])
