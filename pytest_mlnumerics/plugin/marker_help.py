"""What `pytest --markers`, `help()` and the reference say of each marker: its signature, and then its docstring."""

MARKERS = (
    """tolerance(*, rtol=None, atol=None, ulps=None, preset=None, check_dtype=None):
    Set the defaults of this plugin's comparisons for a test, a class or a module.

        @pytest.mark.tolerance(rtol={"float16": 1e-2})

    Args:
        rtol: The relative tolerance, or a `{dtype: number}` mapping. By default it follows the dtype.
        atol: The absolute tolerance, or such a mapping. By default it follows the typical magnitude of each expected
            array.
        ulps: A number of steps of the dtype, in place of `rtol` and `atol`.
        preset: The source of the defaults: "scaled", "exact", "torch" or "jax".
        check_dtype: Whether dtypes must match. If they may differ, the coarser one sets the tolerance.
    """,
    """gradcheck(order=1, modes=None, atol=None, rtol=None, eps=None, *, seed=0, precision=None, formula_rtol=None):
    Run `check_grads` on the `(f, args)` that the test returns. The test fails if it checks nothing.

        @pytest.mark.gradcheck(order=2)

    Args:
        order: The highest order of derivative.
        modes: Any of "rev" and "fwd". By default reverse mode, and forward mode if `f` supports it.
        atol: An absolute allowance for one element of a derivative, or a `{dtype: number}` mapping. None is needed.
        rtol: A relative one, likewise.
        eps: A fixed step for the finite differences. By default it is chosen.
        seed: The seed of the directions and cotangents.
        precision: The dtype that `f` may round to inside, or "tf32".
        formula_rtol: The relative difference between the two formulas that is accepted, for an approximation.
    """,
    """devices(*names, framework=None):
    Parametrize the argument `device`. A device that the machine lacks is skipped.

        @pytest.mark.devices("cpu", "cuda")

    Args:
        *names: Devices, their names or `pytest.param`s. With none, the CPU and each kind of accelerator found.
        framework: "torch", "jax" or "numpy". By default the ini option `mlnumerics_framework`, or else torch.
    """,
    """dtypes(*names, framework=None):
    Parametrize the argument `dtype`. A dtype that is not native on the case's device is skipped.

        @pytest.mark.dtypes("float32", "bfloat16")

    Args:
        *names: Dtypes, their names or `pytest.param`s. With none, float32, float64, float16 and bfloat16.
        framework: "torch", "jax" or "numpy". By default the ini option `mlnumerics_framework`, or else torch.
    """,
    """ranks(*sizes, same_seed=True, timeout=60):
    Run the test's body on each rank of a process group. It may take the arguments `rank` and `world_size`.

        @pytest.mark.ranks(2, 4)

    Args:
        *sizes: The world sizes, each of which makes one test. With none, 2.
        same_seed: Whether each rank starts from the same random state. With False each has its own.
        timeout: Seconds after which the test fails, with the line at which each rank stands.
    """,
    """autocast(dtype="bfloat16", device=None):
    Run the test's body under `torch.autocast`, or skip it where that does not work.

        @pytest.mark.autocast("float16", "cuda")

    Args:
        dtype: "bfloat16" or "float16".
        device: The kind of device. By default that of the test's case, or else all that are found.
    """,
    """x64(enabled=True):
    Switch JAX's 64-bit types for the test and its function-scoped fixtures.

        @pytest.mark.x64

    Args:
        enabled: Whether they are on.
    """,
    """tf32(enabled=True):
    Switch TF32 in torch's matmuls and convolutions, and JAX's matmul precision, for the test.

        @pytest.mark.tf32(False)

    Args:
        enabled: Whether TF32 is allowed.
    """,
    """default_dtype(dtype):
    Set torch's default dtype for the test and its function-scoped fixtures.

        @pytest.mark.default_dtype("float64")

    Args:
        dtype: A floating dtype, or its name.
    """,
    """guard_memory():
    Fence the torch tensors that the test creates, and fill the uninitialised ones with NaN.

        @pytest.mark.guard_memory

    A broken fence fails the test, and names the line that allocated the tensor.
    """,
    """needs_gpu():
    Label a test for `-m needs_gpu`. The plugin sets it on each test whose markers or case need an accelerator.

        @pytest.mark.needs_gpu

    Add it yourself to a test that needs one for another reason, such as `check_devices`.
    """,
    """requires(name, *, absent=False, reason=None):
    Skip without the named capability.

        @requires("nvcc")

    Args:
        name: A built-in one, such as "cuda", or one from the hook `pytest_mlnumerics_capabilities`.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_torch(version=None, *, absent=False, reason=None):
    Skip without torch.

        @requires_torch(">=2.6")

    Args:
        version: A range of versions, such as ">=2.4,<3".
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_jax(version=None, *, absent=False, reason=None):
    Skip without JAX.

        @requires_jax

    Args:
        version: A range of versions, such as ">=0.6".
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_cuda(*, count=1, capability=None, memory_gb=None, framework=None, absent=False, reason=None):
    Skip without an NVIDIA GPU that can be opened.

        @requires_cuda(capability=(8, 0), memory_gb=16)

    Args:
        count: How many cards are needed.
        capability: The lowest compute capability that works, or a range such as ">=9.0,<10".
        memory_gb: The least memory of each card.
        framework: "torch", "jax" or "numpy". By default the ini option `mlnumerics_framework`, or else torch.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_gpu(*, count=1, framework=None, absent=False, reason=None):
    Skip without a CUDA, ROCm, MPS or XPU device.

        @requires_gpu(count=2)

    Args:
        count: How many devices are needed.
        framework: "torch", "jax" or "numpy". By default the ini option `mlnumerics_framework`, or else torch.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_mps(*, absent=False, reason=None):
    Skip without an Apple GPU.

        @requires_mps

    Args:
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_tpu(*, absent=False, reason=None):
    Skip without a TPU.

        @requires_tpu

    Args:
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_amp(dtype="float16", device="cuda", *, absent=False, reason=None):
    Skip unless autocast and `GradScaler` pass a real trial.

        @requires_amp("bfloat16")

    Args:
        dtype: "float16" or "bfloat16".
        device: Where they must work.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_dtype(dtype, device="cpu", framework=None, *, absent=False, reason=None):
    Skip unless a dtype is native on a device.

        @requires_dtype("float8_e4m3fn", "cuda")

    Args:
        dtype: A dtype, or its name.
        device: A device, or its name.
        framework: "torch", "jax" or "numpy". By default the ini option `mlnumerics_framework`, or else torch.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
    """requires_api(name, *, absent=False, reason=None):
    Skip unless a dotted name exists.

        @requires_api("jax.set_mesh")

    Args:
        name: The name. A module that is there and fails to import is an error.
        absent: Whether to run only where the capability is missing.
        reason: Text that is added to the skip's own reason.
    """,
)
BY_NAME = {text.partition("(")[0]: text for text in MARKERS}
