"""The kernels compile for real GPUs, with vector loads and no spills. Compiling needs no GPU."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton", minversion="3.6")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from monitorkit.kernels.fused import device_code, launch  # noqa: E402

pytestmark = [pytest.mark.parametrize("arch", [80, 90]), pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]

FIELD_SETS = {
    "l2": ["pow2"],
    "absmax": ["absmax"],
    "weight stats": ["mean", "m2", "min", "max", "zeros"],
    "everything": device_code.COLUMNS,
}
DTYPES = {dtype.name: dtype for dtype in launch.DTYPES.values()}
VECTOR_LOAD = re.compile(r"ld\.global\S*\.v4\.b32")


def ptx_of(kernel, arch, tmp_path, signature, constants):
    """Also asserts that nothing spills out of the registers."""
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32))
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], usage
    return compiled.asm["ptx"]


def main_ptx(arch, tmp_path, fields, dtype, **tile):
    signature = {"addresses": "*i64", "chunks": "*i64", "partials": "*fp64"}
    constants = {"DTYPE": DTYPES[dtype], "FIELDS": launch.field_mask(FIELD_SETS[fields]), **launch.TILE, **tile}
    return ptx_of(device_code.summarize_chunks, arch, tmp_path, signature, constants)


def hot_loop(ptx):
    """The text from a label to the branch back to it, for the one loop that has vector loads."""
    loops = re.finditer(r"^(\$L__BB\w+):(?=(.*?)\bbra(?:\.uni)?\s+\1;)", ptx, re.MULTILINE | re.DOTALL)
    (loop,) = (match[2] for match in loops if VECTOR_LOAD.search(match[2]))
    return loop


def count_of(dtype, ptx):
    """The number of instructions that compute in, or convert from or to, the dtype."""
    return len(re.findall(rf"^\s*[a-z][\w.]*\.{dtype}\b", ptx, re.MULTILINE))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fields", FIELD_SETS)
def test_the_main_kernel(tmp_path, arch, fields, dtype):
    ptx = main_ptx(arch, tmp_path, fields, dtype)
    loop = hot_loop(ptx)
    assert len(VECTOR_LOAD.findall(loop)) == launch.TILE["LOADS"]
    assert not re.search(r"shfl\.|bar\.|\.shared", loop), "lanes work alone"
    assert "atom." not in ptx
    assert ".ftz" not in ptx, "subnormal elements count"
    # Unwanted fields cost nothing.
    assert bool(re.search(r"(fma|mul)(\.rn)?\.f(32|64)", ptx)) == (fields != "absmax")


@pytest.mark.parametrize(("fields", "dtype"), [("l2", "bf16"), ("everything", "fp32")])
def test_the_hot_loop_has_no_float64_arithmetic_per_element(tmp_path, arch, fields, dtype):
    """Twice the elements in a tile take more float32 instructions, and not one more in float64."""
    whole = hot_loop(main_ptx(arch, tmp_path, fields, dtype))
    half = hot_loop(main_ptx(arch, tmp_path, fields, dtype, LOADS=launch.TILE["LOADS"] // 2))
    assert count_of("f32", whole) > 1.8 * count_of("f32", half)
    assert count_of("f64", whole) == count_of("f64", half) > 0


@pytest.mark.parametrize("tile", ["CHANNELS_LAST", "CHANNELS_FIRST"])
@pytest.mark.parametrize(("fields", "dtype"), [("weight stats", "bf16"), ("everything", "fp32")])
def test_the_channel_kernel(tmp_path, arch, fields, dtype, tile):
    sizes = dict.fromkeys(["channels", "inner", "positions", "per_program"], "i32")
    constants = {"FIELDS": launch.field_mask(FIELD_SETS[fields]), **getattr(launch, tile)}
    if tile == "CHANNELS_LAST":
        constants["inner"] = 1  # as in a launch, where Triton makes a constant of any argument that is 1
    signature = {"tensor": f"*{dtype}", "partials": "*fp64", **sizes}
    ptx = ptx_of(device_code.summarize_channel_blocks, arch, tmp_path, signature, constants)
    assert "atom." not in ptx


@pytest.mark.parametrize("fields", ["l2", "everything"])
def test_the_finishing_kernel(tmp_path, arch, fields):
    signature = {"partials": "*fp64", "bounds": "*i64", "out": "*fp64"}
    constants = {"FIELDS": launch.field_mask(FIELD_SETS[fields]), "ROWS": launch.FINISH_ROWS}
    assert "atom." not in ptx_of(device_code.finish, arch, tmp_path, signature, constants)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sketch_kernel(tmp_path, arch, dtype):
    signature = dict.fromkeys(["addresses", "chunks", "sketch"], "*i64")
    constants = {"DTYPE": DTYPES[dtype], "LANES": launch.SKETCH_LANES}
    ptx = ptx_of(device_code.sketch_chunks, arch, tmp_path, signature, constants)
    assert re.search(r"(atom|red)\.\S*add\.u64", ptx)
    assert re.search(r"(atom|red)\.\S*shared", ptx), "a chunk is binned in shared memory first"
