import dataclasses
import json
import mmap
import shutil

import numpy as np
import pytest

from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import slot_size
from deltafin.tiers.catalog.safetensors import ITEM_SIZES
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder, InPlace
from deltafin.tiers.installed.registry import describe
from support.checkpoints import make_granite, make_k3
from support.running import catalog_of
from support.tensors import edit_header, edit_json, raw_tensors

CHECKPOINTS = {
    "single file, stacked": lambda folder: make_granite(folder),
    "sharded, untied": lambda folder: make_granite(folder, shards=3, tie_word_embeddings=False),
    "odd offsets": lambda folder: make_granite(folder, odd_offsets=True, dtype="F32"),
    "separate experts": lambda folder: make_k3(folder),
}


@pytest.mark.parametrize("make", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_the_units_hold_every_tensor_once_and_aligned(tmp_path, make):
    folder = Folder(make(tmp_path / "model"))
    catalog = describe(folder, lambda done, total: None).catalog
    reader = InPlace(folder.path, folder.stamps, catalog, Checksums(tmp_path / "ledger"))
    slot = memoryview(mmap.mmap(-1, slot_size(catalog)))
    spine, experts = {}, []
    for unit in range(len(catalog)):
        starts = reader.read(unit, slot)
        for tensor, row, rows, extent, offset in catalog.pieces_of(unit):
            start = starts[extent] + offset
            width = int(np.prod(tensor.shape[1:])) * ITEM_SIZES[tensor.dtype]
            data = bytes(slot[start : start + rows * width])
            assert start % 8 == 0
            if catalog.kinds[unit] is Kind.EXPERT:
                experts.append(data)
            else:
                assert len(spine.setdefault(tensor.name, b"")) == row * width
                spine[tensor.name] += data

    raw = raw_tensors(folder.path)
    wanted = {name: data for name, data in raw.items() if not name.startswith(("vision", "mm_"))}
    assert spine == {name: wanted[name] for name in spine}
    rest = b"".join(data for name, data in wanted.items() if name not in spine)
    assert sum(map(len, experts)) == len(rest)
    assert all(data in rest for data in experts)
    assert len({catalog.key(unit) for unit in range(len(catalog))}) == len(catalog)


def test_a_saved_catalog_loads_the_same(tiny_k3, tmp_path):
    built = catalog_of(tiny_k3)
    (tmp_path / "catalog.npz").write_bytes(built.encode())
    loaded = Catalog.load(tmp_path / "catalog.npz")
    for unit in range(len(built)):
        assert loaded.pieces_of(unit) == built.pieces_of(unit)
        assert loaded.extents_of(unit) == built.extents_of(unit)


def test_a_damaged_or_newer_catalog_is_refused(tiny_k3, tmp_path, monkeypatch):
    path = tmp_path / "catalog.npz"
    with monkeypatch.context() as later:
        later.setattr("deltafin.tiers.catalog.units.VERSION", 2)
        path.write_bytes(catalog_of(tiny_k3).encode())
    with pytest.raises(StoreError, match="has format 2"):
        Catalog.load(path)
    path.write_bytes(catalog_of(tiny_k3).encode())
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(StoreError, match="cannot be read"):
        Catalog.load(path)


def test_shards_that_text_does_not_need_may_be_absent(tiny_k3, tmp_path):
    folder = shutil.copytree(tiny_k3, tmp_path / "k3")
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    (vision,) = {file for name, file in weight_map.items() if name.startswith("vision_tower")}
    (folder / vision).unlink()
    assert len(catalog_of(folder)) == len(catalog_of(tiny_k3))


NORM = "model.norm.weight"
SHARD = "model.safetensors"


def _rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def _header(edit):
    return lambda folder: edit_header(folder / SHARD, edit)


def _config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def _index(shard):
    text = json.dumps({"weight_map": {NORM: shard}})
    return lambda folder: (folder / "model.safetensors.index.json").write_text(text)


FAULTS = {
    "truncated data": (_rewrite(SHARD, lambda data: data[:-1]), "is truncated"),
    "truncated header": (_rewrite(SHARD, lambda data: data[:100]), "is truncated"),
    "empty": (_rewrite(SHARD, lambda data: b""), "is truncated"),
    "pointer file": (_rewrite(SHARD, lambda data: b"version https://git-lfs"), "does not start"),
    "broken header": (_rewrite(SHARD, lambda data: data[:8] + b"[" + data[9:]), "is malformed"),
    "no shard": (lambda folder: (folder / SHARD).unlink(), "lacks model.safetensors"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
    "broken config": (_rewrite("config.json", lambda data: data[:-9]), "not valid JSON"),
    "overlap": (_header(lambda h: h.update(twin=h[NORM])), "overlaps"),
    "wrong shape": (_header(lambda h: h[NORM].update(shape=[3])), "belies its shape"),
    "negative offset": (_header(lambda h: h[NORM].update(data_offsets=[-4, 4])), "is malformed"),
    "unknown type": (_header(lambda h: h[NORM].update(dtype="F8_E5M2")), "not supported"),
    "no embedding": (_header(lambda h: h.pop("model.embed_tokens.weight")), "lacks model.embed"),
    "shard above": (_index("../model.safetensors"), "outside the checkpoint"),
    "absolute shard": (_index("/model.safetensors"), "outside the checkpoint"),
    "more layers": (_config(num_hidden_layers=40), "is missing"),
    "more experts": (_config(num_local_experts=99), "does not hold 99 experts"),
    "no count": (_config(num_local_experts="many"), "no usable num_local_experts"),
    "unsupported": (_config(model_type="novel"), "novel checkpoint is unsupported, since the inst"),
    "dense": (_rewrite("config.json", lambda _: b'{"model_type": "llama"}'), "a dense model"),
    "quantized": (_config(quantization={"mode": "mxfp6"}), "quantized by MLX in the mode mxfp6"),
}


@pytest.mark.parametrize(("spoil", "sentence"), FAULTS.values(), ids=FAULTS)
def test_a_bad_checkpoint_gets_a_sentence(tiny_granite, tmp_path, spoil, sentence):
    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    spoil(folder)
    with pytest.raises(ModelError, match=sentence):
        catalog_of(folder)


def test_experts_under_other_names_are_not_taken_for_a_broken_download(tiny_granite, tmp_path):
    def rename(header):
        for name in list(header):
            header[name.replace("put_linear", "put_proj")] = header.pop(name)

    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    edit_header(folder / "model.safetensors", rename)
    with pytest.raises(ModelError, match="no experts under its family's names"):
        catalog_of(folder)


def test_an_experts_size_is_the_mean_where_layers_differ(tiny_granite):
    catalog = catalog_of(tiny_granite)
    size, layers = catalog.expert_size, list(catalog.expert_ranges.values())
    assert size == catalog.sizes[-1]
    extents = catalog.extents.copy()
    extents["length"][catalog.units["extent"][layers[-1][0]] :] *= 1 + len(layers)
    assert dataclasses.replace(catalog, extents=extents).expert_size == 2 * size
