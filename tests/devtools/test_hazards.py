"""The static check, on a few instructions at a time. tests/compile has it on whole kernels."""

import subprocess
import sys

import pytest

from devtools.hazards import find_hazards

PRODUCT = "v_mfma_f32_16x16x32_bf16 v[0:3], v[4:7], v[8:11], v[12:15]"
WIDE_PRODUCT = "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[16:23], v[24:31], v[0:3]"
DPP = "v_mov_b32_dpp v1, v0 row_shr:1 row_mask:0xf bank_mask:0xf"


def hazards_in(code, arch="gfx950"):
    """Lines are separated by " / "."""
    return find_hazards(code.replace(" / ", "\n"), arch)


@pytest.mark.parametrize(
    ("earlier", "later", "states"),
    [
        (PRODUCT, "v_add_f32_e32 v20, v3, v21", 8),
        (PRODUCT, "v_mov_b32_e32 v1, 0", 8),
        (PRODUCT, "ds_write_b32 v20, v2", 8),
        (PRODUCT, "v_cvt_scalef32_pk_bf16_fp4 v13, v20, v21", 3),
        (PRODUCT, "v_mfma_f32_16x16x32_bf16 a[0:3], v[0:3], v[8:11], 0", 8),
        (PRODUCT, "v_mfma_f32_16x16x32_bf16 a[0:3], v[4:7], v[8:11], v[2:5]", 6),
        ("v_mfma_f32_16x16x32_fp8_fp8 v[0:3], v[4:5], v[6:7], 0", WIDE_PRODUCT, 6),
        (WIDE_PRODUCT, "v_add_f32_e32 v40, v0, v41", 12),
        ("v_cvt_scalef32_pk_bf16_fp4 v5, v20, v21 op_sel:[1,1,0]", PRODUCT, 2),
        ("v_mov_b32_e32 v0, 0", DPP, 2),
        ("v_cmpx_eq_u32_e32 vcc, v5, v6", DPP, 5),
        ("v_mov_b32_e32 v0, 0", "v_permlane32_swap_b32_e32 v1, v0", 2),
        ("v_mov_b32_e32 v0, 0", "v_readfirstlane_b32 s0, v0", 1),
        ("v_exp_f32_e32 v0, v1", "v_add_f32_e64 v2, -v0, v2", 1),
        ("v_or_b32_sdwa v0, v1, v2 dst_sel:WORD_1", "v_mov_b32_e32 v3, v0", 1),
        ("v_cvt_pk_fp8_f32 v0, v1, v2 op_sel:[0,0,1]", "v_mov_b32_e32 v3, v0", 1),
        ("v_cmp_gt_i32_e32 vcc, 0, v0", "v_cndmask_b32_e32 v1, v1, v2, vcc", 2),
        ("v_cmp_gt_i32_e32 vcc, 0, v0", "v_div_fmas_f32 v1, v1, v2, v3", 4),
        ("v_readfirstlane_b32 s0, v0", "v_readlane_b32 s1, v1, s0", 4),
        ("v_readfirstlane_b32 s1, v0", "global_load_dword v1, v2, s[0:1]", 5),
        ("s_mov_b32 m0, s4", "global_load_lds_dwordx4 v[0:1], off", 1),
        ("global_store_dwordx4 v[0:1], v[4:7], off", "v_mov_b32_e32 v6, 0", 2),
    ],
)
def test_each_pair_needs_exactly_its_wait_states(earlier, later, states):
    assert len(hazards_in(f"{earlier} / {'s_nop 0 / ' * (states - 1)}{later}")) == 1
    assert hazards_in(f"{earlier} / s_nop {states - 1} / {later}") == []


def test_gfx942_has_a_matrix_result_one_state_sooner():
    code = "v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], 0 / s_nop 6 / v_mov_b32 v9, v0"
    assert hazards_in(code, "gfx950") and not hazards_in(code, "gfx942")


def test_one_kind_of_product_chains_at_once():
    assert hazards_in(f"{WIDE_PRODUCT} / {WIDE_PRODUCT}") == []


def test_a_result_that_a_later_product_replaces_is_no_hazard():
    first, second, third = (
        f"v_mfma_f32_16x16x32_fp8_fp8 {result}, v[0:1], v[2:3], {addend}"
        for result, addend in [("v[8:11]", 0), ("v[10:13]", 0), ("v[10:13]", "v[10:13]")]
    )
    assert hazards_in(f"{first} / {third}") and not hazards_in(f"{first} / {second} / {third}")


@pytest.mark.parametrize(
    "code",
    [
        f"v_mov_b32 v4, 0 / s_cbranch_scc0 .L1 / s_nop 7 / .L1: / {PRODUCT}",
        f".L1: / {PRODUCT} / s_nop 2 / v_mov_b32 v4, 0 / s_cbranch_scc0 .L1",
        "ds_read_b32 v0, v1 / s_cbranch_scc0 .L1 / s_waitcnt lgkmcnt(0) / .L1: / v_mov_b32 v2, v0",
        ".L1: / v_mov_b32 v2, v0 / global_load_dword v0, v[4:5], off / s_cbranch_scc0 .L1",
    ],
)
def test_every_path_counts(code):
    assert len(hazards_in(code)) == 1


@pytest.mark.parametrize(
    ("loads", "counter", "allowed"),
    [
        ("ds_read_b32 v0, v1 / ds_read_b32 v2, v1 / ds_write_b32 v1, v3", "lgkmcnt", 2),
        ("ds_read_b32 v0, v1 / s_load_dword s5, s[2:3], 0x0", "lgkmcnt", 0),
        ("s_load_dword s0, s[2:3], 0x0 / s_load_dword s1, s[2:3], 0x4", "lgkmcnt", 0),
        ("global_load_dword v0, v[2:3], off / global_load_lds_dwordx4 v[2:3], off", "vmcnt", 1),
    ],
)
@pytest.mark.parametrize("use", ["v_add_u32_e32 v9, s0, v0", "v_readfirstlane_b32 s0, v0"])
def test_a_wait_may_allow_only_the_requests_that_follow_a_load(loads, counter, allowed, use):
    assert hazards_in(f"{loads} / s_waitcnt {counter}({allowed}) / {use}") == []
    assert len(hazards_in(f"{loads} / s_waitcnt {counter}({allowed + 1}) / {use}")) == 1


# From the gfx950 kernel as Triton 3.7.1 compiles it if `request_tile` does not pin its slots.
TRITON_3_7 = """
    ds_bpermute_b32 v0, v237, v252
    global_load_lds_dwordx4 v[2:3], off sc0 nt
    ds_bpermute_b32 v2, v207, v252
    s_mov_b32 m0, s45
    s_waitcnt lgkmcnt(2)
    v_cmp_gt_i32_e32 vcc, 0, v0
    v_mad_i64_i32 v[0:1], s[2:3], v0, s96, v[208:209]
    s_waitcnt lgkmcnt(0)
    v_cmp_gt_i32_e64 s[0:1], 0, v2
"""


def test_the_command_fails_on_triton_3_7s_wait_which_counts_a_load_to_lds(tmp_path):
    (faulty := tmp_path / "faulty.s").write_text(TRITON_3_7)
    (mended := tmp_path / "mended.s").write_text(TRITON_3_7.replace("lgkmcnt(2)", "lgkmcnt(1)"))
    command = [sys.executable, "-m", "devtools.hazards", mended]
    assert subprocess.run(command, capture_output=True).returncode == 0
    ran = subprocess.run([*command, faulty], capture_output=True, text=True)
    assert ran.returncode == 1 and "`ds_bpermute_b32 v0, v237, v252`, then `v_cmp" in ran.stdout


@pytest.mark.parametrize(
    ("code", "arch", "message"),
    [
        ("", "gfx950", "no instruction"),
        ("mov.b32 %r1, 0", "gfx950", "'mov.b32' is no instruction"),
        ("s_setpc_b64 s[0:1]", "gfx950", "indirect branch"),
        ("s_endpgm", "gfx1100", "arch must be"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(code, arch, message):
    with pytest.raises(ValueError, match=message):
        hazards_in(code, arch)
