"""Tuning tables."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from devtools.offline import SMS, example_cache, example_problem, on_target
from mla_decode import BlockTable, Contiguous, TopK, TuningTable, custom_kernel, generate_input
from mla_decode.core.device import Device
from mla_decode.formats.catalog import FORMATS
from mla_decode.kernels.aiter import AiterKernel
from mla_decode.kernels.hopper.choice import COMPUTE_BOUND, MXFP4, TILINGS
from mla_decode.kernels.interface import Config, Tiling
from mla_decode.problem.call import Shape
from mla_decode.runtime.dispatch import choose
from mla_decode.runtime.registry import KERNELS
from mla_decode.runtime.table_file import table_from_document, table_to_document
from mla_decode.runtime.tuning import Entry
from mla_decode.tools import tune
from mla_decode.tools.workload import Case, Workload
from tests.support.cases import DEVICE, GPU, assert_rows_close

# Their times are placeholders. Those named for a target hold every tiling of their version there.
TABLES = Path(__file__).with_name("tables")
VERSION_1 = TABLES / "version_1.json"
HOPPER_MXFP4 = TABLES / "mxfp4_sm_90.json"  # each tiling that commit 99b083d offers for it
SMALL_TILING = Tiling(32, 16, 4, 2)


@pytest.mark.parametrize("path", sorted(TABLES.iterdir()), ids=lambda path: path.stem)
def test_stored_tables_open_whole(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        saved, stored = table_to_document(TuningTable.load(path)), json.loads(path.read_text())
    for document in saved, stored:
        document["entries"].sort(key=lambda entry: json.dumps(entry, sort_keys=True))
    assert saved == stored


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942", "gfx950"])
def test_every_entry_of_version_1_serves(arch, monkeypatch):
    monkeypatch.setattr("mla_decode.kernels.aiter.import_aiter", lambda: AiterKernel)
    path = TABLES / f"version_1_{arch}.json"
    table = TuningTable.load(path)
    for record in json.loads(path.read_text())["entries"]:
        cache = example_cache(record["kv_format"], pages=3)
        where = Contiguous(torch.zeros(3, dtype=torch.int32), record["kv_len"])
        q = torch.zeros(2, 16, 576, dtype=torch.bfloat16)
        config = choose(on_target(arch, q, cache, where), table).config
        if record["backend"] == "aiter":
            assert config == Config("aiter", None, record["splits"])
        else:
            tiling = Tiling(
                *(record[name] for name in ("tile", "rows", "warps", "stages", "arithmetic"))
            )
            if record["kernel"] == "hopper":  # the successor is the kernel for those rows
                tiling = TILINGS[record["kv_format"]][tiling.block_m > 16]
            assert config == Config(record["kernel"], tiling, record["workers"])


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "gfx942", "gfx950", "gfx1201"])
def test_every_entry_of_version_2_serves(arch):
    path = TABLES / f"version_2_{arch}.json"
    table = TuningTable.load(path)
    for entry in table._entries:
        shape, stored = entry.shape, entry.config
        dtype = torch.float16 if shape.kv_format == "fp16" else torch.bfloat16
        q = torch.zeros(2, 16, shape.key_width, dtype=dtype)
        where = TopK(torch.zeros(2, shape.kv_len, dtype=torch.int32))
        problem = on_target(arch, q, example_cache(shape.kv_format), where)
        kernel, config = choose(problem, table)
        assert (config.kernel, config.partitions) == (stored.kernel.removesuffix("-wide"), 3), entry
        assert (config.tiling.block_m > 16) == (stored.tiling.block_m > 16), entry
        if stored.tiling in kernel.tilings(shape.kv_format, problem.variant.device):
            assert config.tiling == stored.tiling


def test_both_narrow_mxfp4_tilings_select_the_cuda_kernel_with_their_partitions():
    table, chosen = TuningTable.load(HOPPER_MXFP4), {}
    for shape, stored, _ in table._entries:
        problem = example_problem("sm_90", "mxfp4", shape.addressing or "contiguous", shape.heads)
        problem.shape = shape._replace(addressing=problem.shape.addressing)
        config = choose(problem, table).config
        assert (config.kernel, config.partitions) == ("hopper", stored.partitions)
        chosen.setdefault(stored.tiling[:4], set()).add(config.tiling)
    assert chosen == {
        (128, 16, 8, 2): {MXFP4},
        (64, 16, 12, 3): {MXFP4},
        (64, 64, 12, 3): {COMPUTE_BOUND},
    }


@pytest.mark.parametrize("name", ["version_1_sm_90", "version_2_sm_90", HOPPER_MXFP4.stem])
def test_tuning_another_shape_loses_no_stored_entry(name, pretend, monkeypatch, tmp_path):
    (path := tmp_path / "t.json").write_bytes((TABLES / f"{name}.json").read_bytes())
    stored = TuningTable.load(path)._entries
    found = Entry(Shape("mxfp4", 16, 1, 2, 40), Config("hopper", MXFP4, 2), 1.0)
    pretend("sm_90", SMS["sm_90"])
    monkeypatch.setattr(tune, "_tune_case", lambda *_: [found])
    assert tune.tune([Case(2, 40, "mxfp4")], DEVICE, None, [], path) == 0
    assert set(TuningTable.load(path)._entries) == {*stored, found}


@pytest.mark.parametrize("arch", SMS)
def test_every_tiling_that_tune_can_save_opens_and_is_the_one_that_runs(arch, tmp_path):
    device = Device(arch, arch, SMS[arch])
    offered = [
        (kernel, name, Config(kernel.name, tiling, 3))
        for kernel in KERNELS
        for name in dict.fromkeys(cache_format.name for cache_format in FORMATS)
        for tiling in kernel.tilings(name, device)
    ]
    entries = [Entry(Shape(name, 16, 1, 2, 40), config, 1.0) for _, name, config in offered]
    (path := tmp_path / "t.json").write_text(TuningTable(device, entries)._text)
    assert entries and set(TuningTable.load(path)._entries) == set(entries)
    assert all(kernel.adopt(config, name, device) == config for kernel, name, config in offered)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "t.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert table_to_document(TuningTable.load(path)) == json.loads(VERSION_1.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3; upgrade"),
        ('"entries"', '"entires"', "'entries' is missing"),
        ('"splits": 16', '"splits": 0', "'splits' must be above 0"),
        ('"splits": 16', '"splits": "16"', "'splits' must be of type int"),
        ('"tile": 64', '"tile": 63', "'tile' is the unknown 63"),
        ('"fp8"', '"fp7"', "unknown 'fp7'"),
        ('"aiter"', '"other"', "unknown 'other'"),
        ("]", "", "Expecting"),
        pytest.param("[", "[" * 100_000, "recursion", id="nested"),
    ],
)
def test_a_damaged_table(tmp_path, old, new, message):
    (path := tmp_path / "t.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"t.json is not a usable tuning table: .*{message}"):
        TuningTable.load(path)


def test_retired_tilings_are_kept_but_skipped_with_one_warning(tmp_path):
    work = Workload(Case(2, 40, "bf16"), DEVICE)
    configs = [
        Config("portable", Tiling(512, 16, 4, 2), 3),
        Config("gone", SMALL_TILING, 3),
        Config("portable", SMALL_TILING, 3),
    ]
    entries = [Entry(Shape("bf16", 16, 1, 2, 40), c, time) for time, c in enumerate(configs, 1)]
    (path := tmp_path / "t.json").write_text(TuningTable(GPU, entries)._text)
    with pytest.warns(UserWarning, match="skipping 2 of its entries") as caught:
        table = TuningTable.load(path)
    assert len(caught) == 1 and table._text == path.read_text()
    assert choose(work.problem(), table).config == configs[2]


def test_a_table_for_another_device():
    table = TuningTable(Device("Other GPU", "sm_80", 108), [])
    with pytest.raises(ValueError, match="tuned on Other GPU"):
        custom_kernel(generate_input(1, 1, 4), table=table)


def test_a_table_overrides_its_own_shapes_alone():
    config = Config("portable", SMALL_TILING, 3)
    table = TuningTable(GPU, [Entry(Shape("bf16", 16, 1, 2, 40), config, 1.0)])
    tuned, other = (Workload(Case(2, kv_len, "bf16"), DEVICE) for kv_len in (40, 41))
    assert choose(tuned.problem(), table).config == config != choose(other.problem(), table).config
    assert_rows_close(tuned.call(table=table)(), tuned.expected)


def test_batch_invariance_ignores_tables():
    """A row's bits would depend on whether its batch has a tuned shape."""
    config, a100 = Config("portable", SMALL_TILING, 3), Device("sm_80", "sm_80", 108)
    table = TuningTable(a100, [Entry(Shape("bf16", 16, 1, 2, 64), config, 1.0)])
    q, where = torch.zeros(2, 16, 576).bfloat16(), Contiguous(torch.zeros(3, dtype=torch.int32))
    call = "sm_80", q, example_cache("bf16"), where
    assert choose(on_target(*call), table).config == config
    invariant = on_target(*call, batch_invariant=True)
    assert choose(invariant, table) == choose(invariant, None)


def test_new_keys_mean_version_2_and_old_entries_keep_to_old_calls():
    anywhere, paged = Config("portable", SMALL_TILING, 3), Config("portable", SMALL_TILING, 5)
    shape, a100 = Shape("bf16", 16, 1, 2, 64), Device("sm_80", "sm_80", 108)
    table = TuningTable(a100, [Entry(shape, anywhere, 1.0)])
    assert table_to_document(table)["version"] == 1

    def chosen(addressing, width=576):
        q = torch.zeros(2, 16, width, dtype=torch.bfloat16)
        return choose(on_target("sm_80", q, example_cache("bf16", width), addressing), table).config

    entries = torch.zeros(2, 64, dtype=torch.int32)
    pages = BlockTable(entries[:, :1], entries[0, :2])
    assert chosen(pages) == anywhere
    assert anywhere not in (chosen(pages, width=512), chosen(TopK(entries)))
    both = [*table._entries, Entry(shape._replace(addressing="paged"), paged, 2.0)]
    document = table_to_document(TuningTable(a100, both))
    table = table_from_document(document)
    assert document["version"] == 2 and chosen(pages) == paged
    assert chosen(Contiguous(entries[0, :3])) == anywhere
