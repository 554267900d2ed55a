"""Generates the Python modules of the gRPC services into mulligan/rpc."""

from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent


def build(package_dir: Path) -> None:
    (package_dir / "rpc").mkdir(parents=True, exist_ok=True)
    outputs = [f"--{kind}_out={package_dir.parent}" for kind in ("python", "pyi", "grpc_python")]
    # protoc derives module names from the file's path, so it is shown the file where the modules belong.
    mapping = f"--proto_path=mulligan/rpc={ROOT / 'protos/mulligan/v1'}"
    files = [f"mulligan/rpc/{name}.proto" for name in ("coordinator", "link")]
    if protoc.main(["protoc", mapping, *outputs, *files]) != 0:
        raise SystemExit("cannot build: protoc failed")


if __name__ == "__main__":
    build(ROOT / "python/mulligan")
