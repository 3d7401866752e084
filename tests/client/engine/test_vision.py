"""The tower and projector: their numbers, their steps, their memory and what they refuse."""

import contextlib
import gc
import json
import tracemalloc

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.blocks import vision as blocks
from deltafin.client.engine.vision import Vision, check_tensors
from deltafin.client.images.files import read_image
from deltafin.client.images.patches import Processor
from deltafin.client.images.settings import tower_settings
from deltafin.client.kernels.choice import choose_backend
from deltafin.client.kernels.conversions import to_float32
from deltafin.tiers.catalog.units import Tensor
from deltafin.tiers.errors import ModelError
from support import vision_reference
from support.internals import engine_of
from support.running import Notes
from support.tensors import edit_json
from support.vision import (
    REAL_TOWER,
    TINY_TOWER,
    finished,
    golden_checkpoint,
    image_file,
    make_seeing_k3,
    plan_tower,
    preprocessor_config,
    random_tower,
)

ODD = TINY_TOWER | {
    "patch_size": 5,
    "merge_kernel_size": [3, 3],
    "init_pos_emb_height": 40,
    "init_pos_emb_width": 1,
    "vt_hidden_size": 19,
    "vt_num_attention_heads": 5,
    "qkv_hidden_size": 60,
    "vt_intermediate_size": 33,
    "text_hidden_size": 21,
    "projector_ln_eps": 0.1,
}
UNMERGED = TINY_TOWER | {"merge_kernel_size": [1, 1], "vt_num_attention_heads": 1}


@pytest.fixture(scope="module", params=["native", "mlx"])
def backend(request):
    return choose_backend(request.param, Notes(), ()).backend


@contextlib.contextmanager
def opened(folder, home):
    """Gives what makes a `Vision` of the checkpoint on any back end."""
    config = json.loads((folder / "config.json").read_text())
    with load(folder, home=home.root, draft="off", saved_state="off") as model:
        engine = engine_of(model)
        yield lambda backend=engine.backend: Vision(engine.store, backend, config, Notes())


@pytest.fixture(scope="module")
def golden(shared, common_home, tmp_path_factory):
    folder = golden_checkpoint(shared, tmp_path_factory.mktemp("golden"))
    with opened(folder, common_home) as vision_on:
        yield vision_on


@pytest.fixture(scope="module")
def seeing(common_home, tmp_path_factory):
    with opened(make_seeing_k3(tmp_path_factory.mktemp("seeing")), common_home) as vision_on:
        yield vision_on


def made(tower, size, backend):
    """A random tower, and an image's patches for it."""
    processor = Processor({"vision_config": tower}, preprocessor_config(tower))
    patches = processor.patches(read_image(image_file(size), "It"))
    return blocks.VisionTower(processor.tower, random_tower(tower), backend), patches


@pytest.mark.shared
def test_the_reference_images_give_their_embeddings(golden, backend, shared):
    folder, vision = shared / "vision", golden(backend)
    described = json.loads((folder / "tiny-golden.json").read_text())
    with np.load(folder / "tiny-golden.npz") as expected:
        for entry in described["images"]:
            image = read_image((folder / entry["file"]).read_bytes(), "It")
            assert vision.rows(image) == entry["rows"]
            np.testing.assert_allclose(
                finished(vision.encode(image)),
                expected[f"{entry['name']}_embeddings"],
                rtol=0,
                atol=described["embedding_atol"],
                strict=True,
            )


@pytest.mark.parametrize(
    ("tower", "size", "chunk", "scores"),
    [
        (TINY_TOWER, (1, 1), blocks.CHUNK, blocks.SCORES),
        (TINY_TOWER, (430, 250), blocks.CHUNK, blocks.SCORES),
        (ODD, (41, 73), 20, 5500),  # Two heads of the five in a step.
        (ODD, (73, 41), 5, 600),  # Four queries of a head in a step.
        (UNMERGED, (70, 33), 4, 1),
    ],
)
def test_other_dimensions_and_steps_agree_with_a_float64_reference(
    backend, monkeypatch, tower, size, chunk, scores
):
    monkeypatch.setattr(blocks, "CHUNK", chunk)
    monkeypatch.setattr(blocks, "SCORES", scores)
    ours, patches = made(tower, size, backend)
    floats = {name: to_float32(data) for name, data in random_tower(tower).items()}
    expected = vision_reference.embeddings(patches, floats, tower)
    np.testing.assert_allclose(finished(ours.encode(patches)), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_large_image_holds_no_square_of_scores_and_stays_within_its_memory(backend, monkeypatch):
    monkeypatch.setattr(blocks, "SCORES", 1 << 16)
    monkeypatch.setattr(blocks, "KERNEL_SCRATCH", 0)
    tower = TINY_TOWER | {"patch_size": 2, "vt_num_hidden_layers": 1}
    ours, patches = made(tower, (128, 96), backend)
    allowed = blocks.working_memory(tower_settings({"vision_config": tower}), backend, 3072)
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    tracemalloc.start()
    try:
        finished(ours.encode(patches))
        peak = tracemalloc.get_traced_memory()[1] + mx.get_peak_memory() - before
    finally:
        tracemalloc.stop()
    assert allowed / 4 < peak < allowed < 4 * 3072**2 / 4


def test_images_that_take_turns_or_are_given_up_do_not_change_each_other(seeing, backend):
    vision = seeing(backend)
    one, other = (read_image(image_file(seed=seed), "It") for seed in (1, 2))
    alone = finished(vision.encode(one))
    steps, dropped = vision.encode(one), vision.encode(other)
    done = [next(steps) for _ in range(5) if next(dropped) < 1]
    dropped.close()
    vision.release()
    assert not np.allclose(finished(vision.encode(other)), alone, atol=0.01)
    assert np.array_equal(finished(steps, done.append), alone)
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, 1)


def test_the_tower_is_loaded_only_to_encode_and_its_memory_can_be_let_go(seeing, backend):
    vision, image = seeing(backend), read_image(image_file(), "It")
    gc.collect()
    before = mx.get_active_memory()
    assert vision.rows(image) == 6
    assert vision.size == sum(tensor.nbytes for tensor in plan_tower(TINY_TOWER))
    assert vision.memory(image) < vision.memory(read_image(image_file((300, 200)), "It"))
    assert not vision.is_loaded
    first = finished(vision.encode(image))
    assert mx.get_active_memory() - before > 0.9 * vision.size
    vision.release()
    assert not vision.is_loaded
    assert mx.get_active_memory() <= before
    assert np.array_equal(finished(vision.encode(image)), first)


@pytest.mark.parametrize("checkpoint", ["tiny_granite", "tiny_k3"])
def test_a_model_without_a_tower_says_so(plain, checkpoint):
    engine = engine_of(plain(checkpoint))
    vision = Vision(engine.store, engine.backend, {}, Notes())
    with pytest.raises(ModelError, match=r"(no vision tower|which images need): .*only text"):
        vision.rows(read_image(image_file(), "It"))


@pytest.mark.slow
def test_a_tower_that_its_config_does_not_describe_is_refused_before_it_is_loaded(
    tmp_path, common_home
):
    folder = make_seeing_k3(tmp_path)
    edit_json(folder / "config.json", vision_config=TINY_TOWER | {"vt_num_hidden_layers": 1})
    with opened(folder, common_home) as vision_on, pytest.raises(ModelError, match="no use"):
        vision_on().rows(read_image(image_file(), "It"))


WO = "vision_tower.encoder.blocks.26.wo"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({f"{WO}.weight": None}, f"it lacks {WO}.weight"),
        ({f"{WO}.weight": ("BF16", (1536, 1024))}, r"\[1536, 1024\] and not \[1024, 1536\]"),
        ({f"{WO}.bias": ("BF16", (1024,))}, f"no use for {WO}.bias"),
        ({f"{WO}.weight": ("U32", (1024, 192)), f"{WO}.scales": ("BF16", (1024, 24))}, "quantized"),
    ],
)
def test_tensors_that_are_missing_misshapen_unused_or_quantized_are_named(changes, said):
    settings = tower_settings({"vision_config": REAL_TOWER})
    sound = {each.name: (each.dtype, each.shape) for each in plan_tower(REAL_TOWER)}
    check_tensors([Tensor(name, *form) for name, form in sound.items()], settings)
    with pytest.raises(ModelError, match=f"{said}.*Moonshot's own checkpoint"):
        check_tensors([Tensor(n, *form) for n, form in (sound | changes).items() if form], settings)
