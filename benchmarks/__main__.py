"""`python -m benchmarks [NAME ...]`"""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Bench, describe_machine

USUAL = ["extraction", "ridge", "reading"]
ON_REQUEST = [
    "agreement",
    "pca",
    "regression",
    "batches",
    "passes",
    "lens",
    "trained",
    "service",
    "search",
    "commits",
    "sweep",
    "scale",
    "pairs",
    "words",
    "segments",
    "int8",
    "causal",
    "calls",
    "generation",
    "steering",
    "sequences",
    "offload",
    "host",
    "headline",
    "smollm",
    "gpu",
]


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"Default: {', '.join(USUAL)}, and gpu where there is one. Also: {', '.join(ON_REQUEST)}.",
    )
    parser.add_argument(
        "--work", type=Path, default=Path(".bench"), help="Where stores are made, and kept for next time."
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", default="gpt2,bert-base", help="For extraction. The others use the first.")
    parser.add_argument(
        "--batches", type=int, default=20, help="Of 32 sentences for extraction, and of 4 for headline."
    )
    parser.add_argument("--no-peers", action="store_true", help="Leave out TransformerLens and nnsight.")
    parser.add_argument("--slow-peers", action="store_true", help="Add himalaya and IncrementalPCA.")
    parser.add_argument("--against", type=Path, help="A checkout of another commit, for commits and sweep.")
    parser.add_argument("--layers", type=int, help="How many of its 33 layers sweep takes.")
    parser.add_argument("--rehearse", action="store_true", help="At a tiny size, only to show that they run.")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.names) - {*USUAL, *ON_REQUEST}:
        parser.error(f"unknown benchmark {unknown.pop()}")

    from actstore.compute.gpus import count_gpus

    bench = Bench(
        arguments.work.absolute() / ("rehearsal" if arguments.rehearse else ""),
        arguments.repeats,
        arguments.models.split(","),
        not arguments.no_peers,
        1 if arguments.rehearse else arguments.batches,
        disk_test_bytes=1 << (20 if arguments.rehearse else 30),
        against=arguments.against and arguments.against.absolute(),
        layers=arguments.layers,
        slow_peers=arguments.slow_peers,
        rehearsing=arguments.rehearse,
    )
    bench.work.mkdir(parents=True, exist_ok=True)
    print(describe_machine(bench))
    for name in arguments.names or ([*USUAL, "gpu"] if count_gpus("torch") else USUAL):
        import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    main()
