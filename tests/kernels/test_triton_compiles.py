"""The kernels compile for real GPUs, with vector loads and no spills. Compiling needs no GPU."""

import re
import subprocess

import pytest

triton = pytest.importorskip("triton")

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


def ptx_of(kernel, arch, tmp_path, signature, constants, **options):
    """Also asserts that nothing spills out of the registers."""
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], usage
    return compiled.asm["ptx"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fields", FIELD_SETS)
def test_the_main_kernel(tmp_path, arch, fields, dtype):
    signature = {"addresses": "*i64", "chunks": "*i64", "partials": "*fp64"}
    constants = {"DTYPE": DTYPES[dtype], "FIELDS": launch.field_mask(FIELD_SETS[fields]), **launch.TILE}
    ptx = ptx_of(device_code.summarize_chunks, arch, tmp_path, signature, constants, **launch.REGISTERS)
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", ptx)) >= launch.TILE["LOADS"]
    assert "atom." not in ptx
    # Unwanted fields cost nothing.
    assert bool(re.search(r"(fma|mul)(\.rn)?\.f64", ptx)) == (fields != "absmax")


@pytest.mark.parametrize("tile", ["CHANNELS_LAST", "CHANNELS_FIRST"])
@pytest.mark.parametrize(("fields", "dtype"), [("weight stats", "bf16"), ("everything", "fp32")])
def test_the_channel_kernel(tmp_path, arch, fields, dtype, tile):
    sizes = dict.fromkeys(["channels", "inner", "positions", "per_program"], "i32")
    constants = {"FIELDS": launch.field_mask(FIELD_SETS[fields]), **getattr(launch, tile)}
    signature = {"tensor": f"*{dtype}", "partials": "*fp64", **sizes}
    ptx = ptx_of(device_code.summarize_channel_blocks, arch, tmp_path, signature, constants, **launch.REGISTERS)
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
    assert re.search(
        r"(atom|red)\.\S*add\.u64", ptx_of(device_code.sketch_chunks, arch, tmp_path, signature, constants)
    )
