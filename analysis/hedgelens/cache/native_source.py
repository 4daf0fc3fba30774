"""The fingerprint of the C and C++ sources in `native/`."""

import re
from pathlib import Path

from hedgelens.cache.hashing import hash_json

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_SOURCE_SUFFIXES = (".c", ".cpp", ".h")
_BUILD_FILES = ("source.txt", "build.sh", "lean.cmake")


def fingerprint_native_source(directory: Path) -> str:
    """Hash the sources, patches, build files and pinned llama.cpp version in `directory`.

    Comments and whitespace are excluded.
    """
    sources = [
        path.read_text(encoding="utf-8")
        for path in sorted(directory.rglob("*"))
        if path.suffix in _SOURCE_SUFFIXES
    ]
    for path in sorted(directory.glob("patches/*.patch")):
        diff_lines = path.read_text(encoding="utf-8").partition("\ndiff ")[2].splitlines()
        for sign in "+-":
            sources.append("\n".join(line[1:] for line in diff_lines if line.startswith(sign)))
    texts = [_COMMENT_OR_STRING.sub(lambda match: match[1] or " ", source) for source in sources]
    for name in _BUILD_FILES:
        texts.append(re.sub(r"(?m)^\s*#.*", "", (directory / name).read_text(encoding="utf-8")))
    return hash_json([re.findall(r"\w+|\S", text) for text in texts])
