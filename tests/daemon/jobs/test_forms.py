"""A second form needs only its entry in the table: here, every BF16 matrix widened to float32."""

import math
import mmap
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from deltafin.daemon.hosting.offers import Declined, make_offer
from deltafin.daemon.protocol import Remove, Setup, Verify
from deltafin.daemon.protocol.remote import Look
from deltafin.tiers.catalog.cutting import Tables, fill_units
from deltafin.tiers.catalog.derived import spliced
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.errors import InputError, ModelError
from deltafin.tiers.sources.forms import FORMS, Form
from support.running import flip_bit
from support.store import Store, contents


def derive(original):
    files, tables = list(original.files), Tables()

    def widened(tensor):
        files.append(f"{len(files)}.f32")
        name, _, shape = tensor
        return Stored(name, "F32", shape, len(files) - 1, 0, 4 * math.prod(shape))

    matrices = defaultdict(dict)
    for unit in original.of_kind(Kind.MATRIX).tolist():
        matrices[original.layers[unit]] |= {p.tensor: None for p in original.pieces_of(unit)}
    for layer, tensors in matrices.items():
        # Not the original's size, so that the units have other borders.
        tables.add_all(Kind.MATRIX, layer, fill_units([*map(widened, tensors)], 20_000))
    for layer, units in original.expert_ranges.items():
        experts = ([(widened(p.tensor), 0, p.rows) for p in original.pieces_of(u)] for u in units)
        tables.add_all(Kind.EXPERT, layer, experts)
    return spliced(original, tables.catalog(files))


def fill(outputs, original_rows):
    for piece, values in outputs:
        for place, rows in original_rows(piece):
            values.view(np.uint32)[place] = rows.astype(np.uint32) << 16


@pytest.fixture(params=["repo", "folder"])
def store(request, home, hub, tiny_granite):
    hub.publish("test/granite", tiny_granite)
    name = "test/granite" if request.param == "repo" else str(tiny_granite)
    FORMS.append(Form("wide", is_lossy=False, derive=derive, fill=fill))
    yield Store(home, hub, tiny_granite, name)
    FORMS.pop()


def opened(store, spine):
    return store.opener.open(replace(store.request, spine=spine), lambda *_: None, "use")


def weights(store, spine):
    """The bytes of every tensor, with float32 ones of the form cut back to BF16."""
    model, found = opened(store, spine), defaultdict(bytes)
    catalog, slot = model.catalog, memoryview(mmap.mmap(-1, model.slot_size))
    for unit in catalog.of_kind(Kind.MATRIX, Kind.EXPERT).tolist():
        loaded = model.source.load(unit, slot, store.request.hub)
        store.warnings += filter(None, [loaded.warning])
        for (name, dtype, shape), _, rows, extent, offset in catalog.pieces_of(unit):
            assert dtype == ("BF16" if spine == "original" else "F32")
            step, start = 1 + (dtype == "F32"), loaded.starts[extent] + offset
            halves = np.frombuffer(slot, "<u2", rows * shape[1] * step, start)
            owner = catalog.key(unit) if catalog.kinds[unit] is Kind.EXPERT else None
            found[owner, name] += halves[step - 1 :: step].tobytes()
    return found


def test_a_second_form_is_built_chosen_counted_offered_and_deleted(store):
    with pytest.raises(ModelError, match=r"has no wide spine yet: .* --spine wide"):
        opened(store, "wide")
    with pytest.raises(Declined, match="has no wide spine"):
        make_offer(store.home, store.opener, Look(spine="wide"))

    said = " ".join(store.run(Setup, spine="wide").lines)
    assert "The wide spine is built" in said and "lossy" not in said
    original = store.open()
    assert store.plan.bytes_to_build == 2 * original.catalog.bytes_of(Kind.MATRIX, Kind.EXPERT)
    assert {path.name for path in original.folder.glob("wide*")} == {"wide.json", "wide-checksums"}
    store.restart()
    assert weights(store, "auto") == weights(store, "original")
    assert not store.warnings
    assert opened(store, "auto").opened().spine == "wide"
    assert make_offer(store.home, store.opener, Look(spine="auto"))[1].spine == "wide"
    counted = census(store.home)[0].as_dict()
    assert (counted["wide"], counted["int8"]) == ("built", None)

    assert any(store.home.drive.glob(f"{original.id}-wide/*/*.unit"))
    store.run(Setup, spine="original")
    assert not [*store.home.drive.glob("*-wide"), *original.folder.glob("wide*")]
    assert opened(store, "auto").opened().spine == "original"


@pytest.mark.parametrize("key", ["L1-M0", "L1-E2"])
def test_beside_int8_its_damage_is_named_by_verify_and_healed_by_repair_or_use(store, key):
    store.run(Setup, spine="wide")
    store.run(Setup, spine="int8")
    (path,) = store.home.drive.glob(f"*-wide/L1/{key}.unit")
    before = contents(store.home.drive)
    assert not store.run(Verify).problems

    flip_bit(path, 9)
    done = store.run(Verify)
    assert [str(path) in problem for problem in done.problems] == [True]
    assert "int8 units with the original, 0 damaged" in " ".join(done.lines)
    assert not store.run(Verify, repair=True).problems
    assert contents(store.home.drive) == before

    flip_bit(path, 9)
    assert weights(store, "wide") == weights(store, "original")
    assert "Parts of the wide spine are made again" in store.warnings[0]
    assert contents(store.home.drive) == before


def test_a_spine_that_is_not_in_the_table_is_refused_and_deletes_nothing(store):
    store.run(Setup, spine="wide")
    for spine in ("narrow", "auto"):
        with pytest.raises(InputError, match=f"no '{spine}' spine"):
            store.run(Setup, spine=spine)
    with pytest.raises(Declined, match="has no narrow spine"):
        make_offer(store.home, store.opener, Look(spine="narrow"))
    assert opened(store, "auto").opened().spine == "wide"


def test_a_removal_is_also_known_to_a_source_that_an_ended_build_still_holds(store):
    store.run(Setup, spine="wide")
    model = store.open()
    held = store.opener.derived(model, FORMS[-1])
    store.run(Remove)
    assert not held.replicas.mask().any()
    store.run(Setup, spine="wide")
    assert weights(store, "wide") == weights(store, "original") and not store.warnings
