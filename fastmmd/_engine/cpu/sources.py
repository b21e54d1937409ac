"""Names the C++ sources by their content. setup.py runs this too, and builds the digest into the loops."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent / "native"


def digest() -> int:
    paths = sorted(path for path in FOLDER.iterdir() if path.suffix in (".h", ".cpp"))
    return int(hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:7], 16)
