"""Prints a checkpoint as JSON, going by docs/format.md alone. Tensors show a hash of their bytes."""

import io
import json
import math
import re
import struct
import sys
from pathlib import Path

import xxhash
import zstandard

CHUNK = 1 << 20


def hash128(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


class Index(io.BytesIO):
    def int(self):
        byte = self.read(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * self.int()

    def text(self):
        return self.read(self.int())

    def many(self, read):
        return [read() for _ in range(self.int())]


def unslice(stream, size):
    def tree():
        kind = next(stream)
        return (tree(), tree()) if kind == 0 else next(stream) if kind == 1 else None

    def values(node, count):
        if not isinstance(node, tuple):
            return [next(stream) if node is None else node for _ in range(count)]
        sides = [byte >> bit & 1 for byte in values(None, (count + 7) // 8) for bit in range(8)][:count]
        children = [iter(values(child, sides.count(side))) for side, child in enumerate(node)]
        return [next(children[side]) for side in sides]

    root = tree()
    return b"".join(bytes(values(root, min(8192, size - start))) for start in range(0, size, 8192))


def decode(encoding, stored, size):
    if encoding == 0:
        return stored
    width, rotated = stored[:2]
    words, rest = bytearray(size), stored[2 + 4 * width :]
    for plane, length in enumerate(struct.unpack_from(f"<{width}I", stored, 2)):
        part, rest = rest[:length], rest[length:]
        if length < size // width:
            part = zstandard.decompress(part) if part[0] else unslice(iter(part), size // width)
        words[plane::width] = part
    if not rotated:
        return bytes(words)
    layout = f"<{size // width}{' BH I   Q'[width]}"
    return struct.pack(layout, *(w >> 1 | (w & 1) << 8 * width - 1 for w in struct.unpack(layout, words)))


def read_tensor(index, files):
    dtype = index.text().decode()
    shape = index.many(index.int)
    content = b""
    for _ in range(index.int()):
        box = [index.int() for _ in range(2 * len(shape))]
        assert box == [0] * len(shape) + shape, "this reader takes whole tensors only"
        data, content_hash = files[index.int()], index.read(16)
        size = math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8
        chunks = []
        for start in range(0, size, CHUNK):
            encoding, offset, length = index.int(), index.int(), index.int()
            stored = data[offset : offset + length]
            assert xxhash.xxh3_64_intdigest(stored).to_bytes(8, "little") == index.read(8)
            chunks.append(decode(encoding, stored, min(CHUNK, size - start)))
        assert hash128(b"".join(map(hash128, chunks))) == content_hash
        content = b"".join(chunks)
    return {"dtype": dtype, "shape": shape, "bytes": xxhash.xxh3_64_hexdigest(content)}


def read_node(index, tensors):
    def node():
        return read_node(index, tensors)

    def zigzag(number):
        return number >> 1 ^ -(number & 1)

    def tagged():
        tag, value = index.text().decode(), node()
        return read_node(Index(bytes.fromhex(value)), []) if tag == "ckpt.packed" else {tag: value}

    return [
        lambda: None,
        lambda: False,
        lambda: True,
        lambda: zigzag(index.int()),
        lambda: struct.unpack("<d", index.read(8))[0],
        lambda: index.text().decode(),
        lambda: index.text().hex(),
        lambda: index.many(node),
        lambda: index.many(node),
        lambda: dict(index.many(lambda: (node(), node()))),
        tagged,
        lambda: tensors[index.int()],
    ][index.int()]()


def main(folder):
    text = (folder / "manifest.json").read_bytes()
    assert text[-35:] == b'  "checksum": "%s"\n}\n' % xxhash.xxh3_64_hexdigest(text[:-35]).encode()
    manifest = json.loads(text)
    assert manifest["version"] == 1 and set(manifest["features"]) <= {"missing-values", "skipped-data"}
    contents = {file["name"]: (folder / file["name"]).read_bytes() for file in manifest["files"]}
    for file in manifest["files"]:
        assert len(contents[file["name"]]) == file["size"]
        assert file.get("checksum") in (None, xxhash.xxh3_64_hexdigest(contents[file["name"]]))
    index = Index(contents[manifest["index"]])
    assert index.read(16) == b"CKPTINDX" + struct.pack("<II", 1, 0)
    files = [contents[name.decode()] for name in index.many(index.text)]
    tensors = index.many(lambda: read_tensor(index, files))
    print(json.dumps({"state": read_node(index, tensors), "config": read_node(index, tensors)}))
    assert index.read() == b""


main(Path(sys.argv[1]))
