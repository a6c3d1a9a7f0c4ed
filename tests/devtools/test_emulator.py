"""The emulator's instructions, against values worked out from the CDNA3 and CDNA4 ISA manuals."""

import struct

import numpy as np
import pytest
import torch

from devtools.emulator import Fault, Unsupported, floats, memory
from devtools.emulator.program import Program
from devtools.emulator.wave import EXEC, LANES, M0, POISON, VCC, Wave

TORCH_FP8 = {"gfx950": torch.float8_e4m3fn, "gfx942": torch.float8_e4m3fnuz}


def f32(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def execute(code, arch="gfx950", tensor=None, lds=None, **registers):
    """Runs lines separated by " / ". s[20:21] points to `tensor`, and s[20:23] describes it."""
    tensor = torch.arange(256, dtype=torch.int32) if tensor is None else tensor
    scratch = memory.poisoned("scratch", 64 * 8), 8
    wave = Wave(memory.of_tensors([tensor]), memory.poisoned("LDS", 2048), scratch)
    wave.sgprs[20:24] = tensor.data_ptr() % 2**32, tensor.data_ptr() >> 32, tensor.nbytes, 0
    if lds is not None:
        wave.lds.write(np.array([0]), lds.view(np.uint8)[None])
    for name, value in registers.items():
        value = f32(value) if isinstance(value, float) else value
        if name == "scc":
            wave.scc = value
        elif name in ("exec", "vcc"):
            first = EXEC if name == "exec" else VCC
            wave.sgprs[first : first + 2] = value % 2**32, value >> 32
        elif name[0] == "v":
            wave.vgprs[int(name[1:])] = np.asarray(value) % 2**32
        else:
            wave.sgprs[M0 if name == "m0" else int(name[1:])] = value % 2**32
    wave.note_exec()
    with np.errstate(all="ignore"):
        Program("\n".join([*code.split(" / "), "s_endpgm"]), arch).run(wave)
    return wave


def lds_words(wave, start, count):
    return wave.lds.read(np.array([start]), 4 * count).view(np.uint32)[0].tolist()


@pytest.mark.parametrize(
    ("opcode", "a", "b", "scc", "result", "new_scc"),
    [
        ("s_add_u32", 0xFFFFFFFF, 2, 0, 1, 1),
        ("s_add_i32", -1, 2, 1, 1, 0),
        ("s_add_i32", 0x7FFFFFFF, 1, 0, 0x80000000, 1),
        ("s_addc_u32", 5, 6, 1, 12, 0),
        ("s_sub_u32", 1, 2, 0, 0xFFFFFFFF, 1),
        ("s_subb_u32", 2, 2, 1, 0xFFFFFFFF, 1),
        ("s_mul_i32", -3, 5, 1, -15, 1),
        ("s_mul_hi_u32", -1, 16, 0, 15, 0),
        ("s_mul_hi_i32", -1, 16, 0, -1, 0),
        ("s_lshl_b32", 0x80000000, 33, 1, 0, 0),
        ("s_lshr_b32", -16, 2, 0, 0x3FFFFFFC, 1),
        ("s_ashr_i32", -16, 2, 0, -4, 1),
        ("s_lshl2_add_u32", 3, 1, 1, 13, 0),
        ("s_andn2_b32", 0b1100, 0b1010, 0, 0b0100, 1),
        ("s_bfe_u32", 0xABCD, 8 << 16 | 4, 0, 0xBC, 1),
        ("s_bfe_i32", 0xABCD, 8 << 16 | 4, 0, -0x44, 1),
        ("s_min_i32", -1, 1, 0, -1, 1),
        ("s_min_u32", -1, 1, 1, 1, 0),
        ("s_cselect_b32", 7, 9, 0, 9, 0),
    ],
)
def test_scalar_arithmetic(opcode, a, b, scc, result, new_scc):
    wave = execute(f"{opcode} s0, s1, s2", s1=a, s2=b, scc=scc)
    assert (wave.sgprs[0], wave.scc) == (result % 2**32, new_scc)


def test_short_scalar_constants_follow_the_sign_of_their_type():
    assert execute("s_movk_i32 s0, 0xff00").sgprs[0] == 0xFFFFFF00
    assert execute("s_addk_i32 s0, 0xffff", s0=5).sgprs[0] == 4
    assert execute("s_cmpk_lt_u32 s0, 0xffff", s0=5).scc
    assert not execute("s_cmpk_lt_i32 s0, 0xffff", s0=5).scc


def test_a_loop():
    code = "top: / s_add_i32 s1, s1, s0 / s_add_i32 s0, s0, -1 / s_cmp_lg_u32 s0, 0"
    assert execute(f"{code} / s_cbranch_scc1 top", s0=10, s1=0).sgprs[1] == 55


def test_an_endless_loop_is_a_fault():
    with pytest.raises(Fault, match="does not end"):
        execute("top: / s_branch top")


def test_inactive_lanes_keep_their_registers_and_compare_false():
    code = "v_cmp_gt_u32_e32 vcc, 3, v0 / s_and_saveexec_b64 s[0:1], vcc / v_mov_b32_e32 v1, 7"
    wave = execute(f"{code} / v_cmp_ne_u32_e64 s[2:3], 1, v0", v0=LANES, v1=0)
    assert wave.vgprs[1].tolist() == [7] * 3 + [0] * 61
    assert (wave.pair(0), wave.pair(2)) == (2**64 - 1, 0b101)


@pytest.mark.parametrize(
    ("code", "sources", "result"),
    [
        ("v_subrev_u32_e32 v0, v1, v2", (3, 1), -2),
        ("v_sub_u32_e64 v0, v1, v2 clamp", (1, 3), 0),
        ("v_lshlrev_b32_e32 v0, v1, v2", (36, 3), 48),
        ("v_ashrrev_i32_e32 v0, 4, v1", (-32,), -2),
        ("v_lshrrev_b16_e32 v0, 4, v1", (0x12345678,), 0x0567),
        ("v_lshl_add_u32 v0, v1, v2, v3", (3, 4, 5), 53),
        ("v_add_lshl_u32 v0, v1, v2, v3", (3, 4, 5), 224),
        ("v_mul_u32_u24_e32 v0, v1, v2", (0x01000002, 3), 6),
        ("v_mad_i32_i24 v0, v1, v2, v3", (0x00FFFFFF, 3, 10), 7),
        ("v_mul_hi_u32 v0, v1, v2", (-1, -1), 0xFFFFFFFE),
        ("v_mul_hi_i32 v0, v1, v2", (-1, -1), 0),
        ("v_bfe_u32 v0, v1, 4, 8", (0xABCD,), 0xBC),
        ("v_bfe_i32 v0, v1, 4, 8", (0xABCD,), -0x44),
        ("v_bfi_b32 v0, v1, v2, v3", (0xFF00, 0x1234, 0x5678), 0x1278),
        ("v_alignbit_b32 v0, v1, v2, 8", (0x11223344, 0x55667788), 0x44556677),
        ("v_perm_b32 v0, v1, v2, v3", (0x11223344, 0x55667788, 0x0D0C0700), 0xFF001188),
        ("v_perm_b32 v0, v1, v2, v3", (0x80000000, 0x00008000, 0x0B0A0908), 0xFF0000FF),
        ("v_bitop3_b32 v0, v1, v2, v3 bitop3:0x6c", (0xF0, 0xCC, 0xAA), 0x6C),
        ("v_med3_i32 v0, v1, v2, v3", (9, -4, 2), 2),
        ("v_max_f32_e32 v0, v1, v2", (float("nan"), -2.0), -2.0),
        ("v_fma_f32 v0, -v1, |v2|, 0.5", (2.0, -3.0), -5.5),
        ("v_fma_f32 v0, v1, v1, v2", (1 + 2.0**-12, -1 - 2.0**-11), 2.0**-24),
        ("v_mov_b32 v0, 1.0 / v_fmac_f32_e32 v0, v1, v2", (2.0, 3.0), 7.0),
        ("v_fmamk_f32 v0, v1, 0x40400000, v2", (2.0, 1.0), 7.0),
        ("v_exp_f32_e32 v0, v1", (-3.0,), 0.125),
        ("v_exp_f32_e32 v0, v1", (-127.0,), 0.0),
        ("v_ldexp_f32 v0, v1, v2", (3.0, -1), 1.5),
        ("v_cvt_i32_f32_e32 v0, v1", (-2.75,), -2),
        ("v_cvt_u32_f32_e32 v0, v1", (1e20,), 0xFFFFFFFF),
        ("v_cvt_pk_bf16_f32 v0, v1, v2", (0x3F808000, 0x3F818000), 0x3F823F80),
        ("v_cvt_pk_f16_f32 v0, v1, v2", (1.0, -2.0), 0xC0003C00),
        ("v_pk_mul_f16 v0, v1, v2 op_sel_hi:[1,0]", (0x42004000, 0x00004400), 0x4A004800),
        ("v_fma_mixlo_f16 v0, v1, v2, 0 op_sel:[1,0,0] op_sel_hi:[1,0,0]", (0x42000000, 2.0),
         POISON & 0xFFFF0000 | 0x4600),
        ("v_add_u32_sdwa v0, sext(v1), v2 dst_sel:DWORD src0_sel:BYTE_1 src1_sel:WORD_1",
         (0xFE00, 0x00050000), 3),
        ("v_mov_b32_sdwa v0, v1 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_0",
         (0x1234,), POISON & 0xFF00FFFF | 0x340000),
        # e4m3: 38 is 1, c4 is -3, 01 is 2^-9, 7e is 448. fp4: 1 is 0.5, 7 is 6, b is -1.5.
        ("v_cvt_scalef32_pk_f16_fp8 v0, v1, 1.0", (0x7E01C438,), 0xC2003C00),
        ("v_cvt_scalef32_pk_bf16_fp8 v0, v1, 2.0 op_sel:[1,0,0]", (0x7E01C438,), 0x44603B80),
        ("v_cvt_scalef32_pk_bf16_fp4 v0, v1, v2 op_sel:[1,0,0]", (0x00B77100, 1.0), 0x40C03F00),
        ("v_cvt_scalef32_pk_bf16_fp4 v0, v1, v2 op_sel:[0,1,0]", (0x00B77100, -5.0), 0xC0C041C0),
        ("v_cvt_f32_fp8_sdwa v0, v1 src0_sel:BYTE_1", (0x7E01C438,), -3.0),
        ("v_cvt_pk_fp8_f32 v0, v1, v2 op_sel:[0,0,1]", (1.0625, -3.1), 0xC4380000 | 0x7FFF),
    ],
)  # fmt: skip
def test_vector_arithmetic(code, sources, result):
    wave = execute(code, **{f"v{number + 1}": value for number, value in enumerate(sources)})
    assert set(wave.vgprs[0]) == {f32(result) if isinstance(result, float) else result % 2**32}


@pytest.mark.parametrize(
    ("code", "low", "high"),
    [
        ("v_add_co_u32 v0, vcc, v2, v4 / v_addc_co_u32 v1, vcc, v3, v5, vcc", 1, 5),
        ("v_sub_co_u32 v0, vcc, v4, v2 / v_subb_co_u32 v1, vcc, v5, v3, vcc", 3, 1),
        ("v_lshl_add_u64 v[0:1], v[2:3], 1, v[4:5]", 0, 7),
        ("v_mad_u64_u32 v[0:1], s[0:1], v2, v4, v[4:5]", 0, 5),
        ("v_mad_i64_i32 v[0:1], s[0:1], v2, v4, v[4:5]", 0, 3),
        ("v_pk_mov_b32 v[0:1], v[2:3], v[4:5] op_sel:[1,0]", 1, 2),
    ],
)
def test_pairs_of_registers(code, low, high):
    wave = execute(code, v2=0xFFFFFFFF, v3=1, v4=2, v5=3)
    assert wave.vgprs[:2, 9].tolist() == [low, high]


def test_packed_fp32_selects_and_negates_each_half():
    code = "v_pk_add_f32 v[0:1], v[0:1], v[2:3] op_sel:[0,1] op_sel_hi:[0,0] neg_hi:[0,1]"
    wave = execute(code, v0=1.0, v1=2.0, v2=10.0, v3=20.0)
    assert wave.vgprs[:2, 0].tolist() == [f32(21), f32(-9)]


@pytest.mark.parametrize(
    ("opcode", "holds"),
    [("lt", "1000"), ("nlt", "0111"), ("lg", "1010"), ("neq", "1011"), ("u", "0001")],
)
def test_comparisons_with_nan(opcode, holds):
    values = np.resize([f32(value) for value in (0, 1, 2, float("nan"))], 64)
    wave = execute(f"v_cmp_{opcode}_f32_e64 vcc, v0, 1.0", v0=values)
    assert f"{wave.pair(VCC) % 16:04b}"[::-1] == holds


@pytest.mark.parametrize("arch", TORCH_FP8)
def test_fp8_agrees_with_torch(arch):
    decoded = torch.arange(256, dtype=torch.uint8).view(TORCH_FP8[arch]).float()
    np.testing.assert_array_equal(floats.FP8[arch], decoded)
    values = floats.BF16[abs(floats.BF16) <= np.nanmax(floats.FP8[arch])]
    codes = torch.from_numpy(values).to(TORCH_FP8[arch]).view(torch.uint8)
    np.testing.assert_array_equal(floats.to_fp8(values, arch, False), codes)


def test_fp8_overflows_to_nan_unless_the_mode_saturates():
    code = "v_cvt_pk_fp8_f32 v0, v1, v1"
    saturate = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"
    assert execute(code, v0=0, v1=500.0).vgprs[0, 0] == 0x7F7F
    assert execute(f"{saturate} / {code}", v0=0, v1=500.0).vgprs[0, 0] == 0x7E7E
    assert execute(code, "gfx942", v0=0, v1=500.0).vgprs[0, 0] == 0x8080


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("quad_perm:[1,0,3,2] row_mask:0xf bank_mask:0xf", {0: 1, 7: 6, 62: 63}),
        ("row_shr:2 row_mask:0xf bank_mask:0xf", {1: 99, 2: 0, 17: 99, 31: 29}),
        ("row_shr:2 row_mask:0xf bank_mask:0xf bound_ctrl:1", {17: 0, 31: 29}),
        ("row_shl:4 row_mask:0xf bank_mask:0x5", {0: 4, 4: 99, 24: 28}),
        ("row_ror:4 row_mask:0xf bank_mask:0xf", {16: 28, 20: 16}),
        ("row_bcast:15 row_mask:0xa bank_mask:0xf", {3: 99, 20: 15, 40: 99, 50: 47}),
        ("row_bcast:31 row_mask:0xf bank_mask:0xf", {31: 99, 32: 31, 63: 31}),
        ("row_half_mirror row_mask:0xf bank_mask:0xf", {0: 7, 9: 14}),
    ],
)
def test_dpp(control, expected):
    wave = execute(f"v_mov_b32_dpp v0, v1 {control}", v0=99, v1=LANES)
    assert {lane: wave.vgprs[0, lane] for lane in expected} == expected


def test_exchanges_between_lanes():
    def rows(code):
        wave = execute(f"{code} / s_waitcnt lgkmcnt(0)", v0=LANES, v1=100 + LANES, v2=4 * LANES)
        return wave.vgprs[:2, ::16].tolist()

    assert rows("v_permlane32_swap_b32 v0, v1") == [[0, 16, 100, 116], [32, 48, 132, 148]]
    assert rows("v_permlane16_swap_b32 v0, v1") == [[0, 100, 32, 132], [16, 116, 48, 148]]
    assert rows("ds_bpermute_b32 v0, v2, v1 offset:80")[0] == [120, 136, 152, 104]
    assert rows("ds_swizzle_b32 v0, v1 offset:swizzle(SWAP,16)")[0] == [116, 100, 148, 132]
    assert rows("v_readlane_b32 s0, v1, 5 / v_writelane_b32 v0, s0, 16")[0] == [0, 105, 32, 48]
    assert execute("v_readfirstlane_b32 s0, v0", v0=LANES, exec=0b11000).sgprs[0] == 3


@pytest.mark.parametrize(
    ("opcode", "side", "depth", "dtype"),
    [
        ("16x16x32_bf16", 16, 32, torch.bfloat16),
        ("16x16x16_f16", 16, 16, torch.float16),
        ("32x32x16_f16", 32, 16, torch.float16),
        ("16x16x32_fp8_fp8", 16, 32, torch.float8_e4m3fn),
    ],
)
def test_matrix_product(opcode, side, depth, dtype):
    a, b = torch.randint(-8, 9, (2, side, depth), generator=torch.Generator().manual_seed(0))
    each, results = depth * side // 64, side * side // 64
    given = {}
    for first, matrix in (32, a), (40, b):  # b is B transposed
        held = torch.stack([matrix[lane % side].split(each)[lane // side] for lane in range(64)])
        words = held.to(dtype).view(torch.int32).T.long().numpy()
        given |= {f"v{first + number}": row for number, row in enumerate(words)}
    last = len(words) - 1
    operands = f"v[0:{results - 1}], v[32:{32 + last}], v[40:{40 + last}], 1.0"
    got = execute(f"v_mfma_f32_{opcode} {operands}", **given).vgprs.view(np.float32)
    for register in range(results):
        rows = 8 * (register // 4) + 4 * (LANES // side) + register % 4
        assert got[register].tolist() == ((a @ b.T)[rows, LANES % side] + 1).tolist()


def test_transposing_reads():
    wait = "s_waitcnt lgkmcnt(0)"
    wave = execute(f"ds_read_b64_tr_b16 v[0:1], v2 / {wait}", lds=np.arange(256, dtype="u2"),
                   v2=8 * LANES)  # fmt: skip
    assert wave.vgprs[:2, 18].copy().view("u2").tolist() == [66, 82, 98, 114]
    wave = execute(f"ds_read_b64_tr_b8 v[0:1], v2 / {wait}", lds=np.arange(512).astype("u1"),
                   v2=8 * LANES)  # fmt: skip
    assert wave.vgprs[:2, 18].copy().view("u1").tolist() == list(range(130, 256, 16))


def test_paired_lds_accesses_scale_their_offsets():
    write = "ds_write2st64_b32 v0, v1, v2 offset0:1 offset1:2"
    read = "ds_read2_b32 v[4:5], v0 offset0:65 offset1:128 / s_waitcnt lgkmcnt(0)"
    wave = execute(f"{write} / {read}", v0=4 * LANES, v1=LANES, v2=100 + LANES)
    assert wave.vgprs[4:6, 3].tolist() == [4, 103]


def test_narrow_loads_and_stores():
    tensor = torch.full((64,), 0x1280, dtype=torch.int16)
    loads = "global_load_sbyte v1, v0, s[20:21] / global_load_ubyte v2, v0, s[20:21]"
    store = "global_store_short_d16_hi v0, v3, s[20:21]"
    code = f"{loads} / {store} / s_waitcnt vmcnt(0)"
    wave = execute(code, tensor=tensor, v0=2 * LANES, v3=0x00070009, exec=0b11)
    assert wave.vgprs[1:3, 1].tolist() == [0xFFFFFF80, 0x80]
    assert (tensor[:3].tolist(), wave.vgprs[1, 2]) == ([7, 7, 0x1280], POISON)


def test_each_lane_has_its_own_scratch():
    code = "scratch_store_dword off, v0, off offset:4 / scratch_load_dword v1, off, off offset:4"
    assert execute(f"{code} / s_waitcnt vmcnt(0)", v0=LANES).vgprs[1].tolist() == LANES.tolist()


@pytest.mark.parametrize(("allowed", "arrived"), [(3, 0), (2, 1), (1, 1), (0, 2)])
def test_loads_arrive_in_order_and_only_when_waited_for(allowed, arrived):
    first, second = (f"global_load_dword v{n}, v0, s[20:21] offset:{4 * n}" for n in (1, 2))
    code = f"{first} / global_store_dword v0, v0, s[20:21] / {second} / s_waitcnt vmcnt({allowed})"
    wave = execute(code, v0=0, v1=0, v2=0)
    assert wave.vgprs[1:3, 0].tolist() == [1, 2][:arrived] + [POISON] * (2 - arrived)


@pytest.mark.parametrize(
    ("wait", "from_lds", "scalar"),
    [("vmcnt(0)", POISON, POISON), ("lgkmcnt(1)", 7, POISON), ("lgkmcnt(0)", 7, 2)],
)
def test_only_a_count_of_zero_delivers_scalar_loads(wait, from_lds, scalar):
    code = "s_load_dword s0, s[20:21], 0x8 / ds_read_b32 v1, v0 / ds_read_b32 v2, v0"
    wave = execute(f"{code} / s_waitcnt {wait}", lds=np.array([7], "u4"), v0=0, s0=0)
    assert (wave.vgprs[1, 0], wave.sgprs[0]) == (from_lds, scalar)


@pytest.mark.parametrize(
    "load",
    ["buffer_load_dwordx4 v0, s[20:23], 0 offen nt lds", "global_load_lds_dwordx4 v0, s[20:21]"],
)
def test_a_load_to_lds_spoils_its_place_at_once_and_fills_it_late(load):
    setting = dict(lds=np.zeros(512, "u4"), v0=16 * (63 - LANES), m0=32, exec=0b101)
    early = execute(f"{load} / s_waitcnt lgkmcnt(0)", **setting)
    assert lds_words(early, 32, 12) == [2**32 - 1] * 4 + [0] * 4 + [2**32 - 1] * 4
    late = execute(f"{load} / s_waitcnt vmcnt(0)", **setting)
    assert lds_words(late, 32, 12) == [252, 253, 254, 255, 0, 0, 0, 0, 244, 245, 246, 247]


def test_beyond_a_buffer_loads_give_zero_and_stores_do_nothing():
    tensor, offsets = torch.full((2,), 5, dtype=torch.int32), np.where(LANES == 1, 4, 2**31)
    accesses = [f"buffer_{verb}_dword v{n}, v0, s[20:23], 0 offen" for n, verb in
                [(1, "load"), (2, "store")]]  # fmt: skip
    direct = "buffer_load_dword v0, s[20:23], 0 offen lds / s_waitcnt vmcnt(0)"
    wave = execute(" / ".join([*accesses, direct]), tensor=tensor, v0=offsets, v2=9, m0=0)
    assert (wave.vgprs[1, :3].tolist(), tensor.tolist()) == ([0, 5, 0], [5, 9])
    assert lds_words(wave, 0, 3) == [0, 9, 0]


@pytest.mark.parametrize(
    "code",
    [
        "global_load_dword v1, v0, s[20:21] offset:13",
        "global_store_byte v0, v0, s[20:21] offset:-1",
        "s_load_dwordx8 s[0:7], s[20:21], 0x0",
        "ds_read_b64 v[2:3], v0 offset:2044",
    ],
)
def test_an_access_outside_its_memory_is_a_fault(code):
    within_larger_storage = torch.zeros(64, dtype=torch.int32)[8:12]
    execute("global_load_dword v1, v0, s[20:21] offset:12", tensor=within_larger_storage, v0=0)
    with pytest.raises(Fault, match=code.split()[0]):
        execute(code, tensor=within_larger_storage, v0=0)


@pytest.mark.parametrize(
    "code",
    [
        "v_sin_f32_e32 v0, v1",
        "s_sleep 1",
        "global_atomic_add v0, v1, s[20:21]",
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "v_add_f32_e64 v0, v1, v2 clamp",
        "v_mov_b32_e32 v0, src_shared_base",
        "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[4:7], v[8:11], 0 cbsz:4 blgp:4",
    ],
)
def test_what_is_unknown_is_an_error(code):
    with pytest.raises(Unsupported, match=code.split()[0]):
        execute(code)
