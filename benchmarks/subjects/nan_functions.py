"""Functions that make a NaN or an infinity at the line marked `# origin`. A `# decoy` line makes one on purpose."""

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

FUNCTIONS = []
X, EMPTY_ROW = [[0.0, 1.0, 2.0], [-1.0, 3.0, 600.0]], [[True, False, True], [False, False, False]]


def runs_in(framework, dtype="float32"):
    def register(function):
        x = torch.tensor(X, dtype=getattr(torch, dtype)) if framework == "torch" else jnp.array(X, dtype)
        FUNCTIONS.append((framework, function, x))
        return function

    return register


@runs_in("torch")
def log_of_a_negative(x):
    y = x.log()  # origin
    return (2 * y).sum(-1)


@runs_in("torch")
def zero_over_zero(x):
    y = x / x.abs()  # origin
    return y.tanh()


@runs_in("torch")
def naive_softmax(x):
    weights = x.exp()  # origin
    return weights / weights.sum(-1, keepdim=True)


@runs_in("torch", "float16")
def squares_in_half_precision(x):
    squares = x * x  # origin
    return squares / squares.mean()


@runs_in("torch")
def a_fully_masked_row(x):
    logits = x.masked_fill(~torch.tensor(EMPTY_ROW), -torch.inf)  # decoy
    weights = logits.softmax(-1)  # origin
    return weights @ x.T


@runs_in("torch")
def slope_of_sqrt_at_zero(x):
    size = x.abs()
    root = size.sqrt()  # origin
    return root.sum()


@runs_in("torch")
def the_branch_that_where_drops(x):
    logs = x.abs().log()  # origin
    return torch.where(x == 0, 0, logs)


@runs_in("torch")
def a_cleaned_nan_before_the_real_one(x):
    cleaned = x.sqrt().nan_to_num()  # decoy
    return (cleaned - 1).log()  # origin


@runs_in("torch")
def a_nan_that_is_sliced_away(x):
    first = (x + 0.5).log()  # decoy
    second = (x - 1.5).sqrt()  # origin
    return torch.cat([first, second])[2:]


@runs_in("torch")
def a_mask_from_a_logarithm(x):
    mask = torch.tensor([1.0, 0.0, 1.0]).log()  # decoy
    logits = x / 600 + mask
    weights = logits.softmax(-1)
    return (weights + x).sqrt()  # origin


@runs_in("torch")
def a_matmul_under_autocast(x):
    with torch.autocast("cpu", torch.float16):
        scores = x @ x.T  # origin
        return scores.softmax(-1)


@runs_in("torch")
def a_cast_of_a_fill(x):
    bias = torch.full_like(x, -1e9)
    narrow = bias.half()  # origin
    return (x.half() + narrow).softmax(-1)


@runs_in("torch")
def in_place(x):
    y = x.clone()
    y[1].div_(y[0])  # origin
    return y.mul_(2)


@runs_in("torch")
def slope_of_acos_at_one(x):
    cosines = x.clamp(-1, 1)
    return cosines.acos()  # origin


@runs_in("torch")
def deviation_of_one_element(x):
    column = F.relu(x)[:, :1]
    return x / column.std(-1, keepdim=True)  # origin


@runs_in("torch")
def a_recurrence_that_explodes(x):
    state = x
    for _ in range(6):
        state = state * state  # origin
        state = state - state.mean()
    return state


@torch.library.custom_op("nan_origins::scaled", mutates_args=())
def opaque_kernel(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() * float("inf"))


@runs_in("torch")
def an_opaque_kernel(x):
    y = opaque_kernel(x + 1)  # origin
    return y.sum()


@runs_in("jax")
def jax_log_of_a_negative(x):
    y = jnp.log(x)  # origin
    return (2 * y).sum(-1)


@runs_in("jax")
@jax.jit
def inside_jit(x):
    weights = jnp.exp(x)  # origin
    return weights / weights.sum(-1, keepdims=True)


@runs_in("jax")
def inside_scan(x):
    def step(state, row):
        state = state + row
        return state, jnp.sqrt(state)  # origin

    return jax.lax.scan(step, jnp.full(3, 0.5), x)[1]


@runs_in("jax")
def inside_cond(x):
    def steep(x):
        return x**20  # origin

    return jax.lax.cond(x.sum() > 0, steep, jnp.sin, x)


@runs_in("jax")
def jax_fully_masked_row(x):
    logits = jnp.where(jnp.array(EMPTY_ROW), x, -jnp.inf)  # decoy
    weights = jax.nn.softmax(logits)  # origin
    return weights @ x.T


@runs_in("jax")
def slope_of_a_norm_at_zero(x):
    rows = x * jnp.array([[0.0], [1.0]])
    return jnp.linalg.norm(rows, axis=-1)  # origin


@runs_in("jax")
@jax.jit
def jax_branch_that_where_drops(x):
    roots = jnp.sqrt(x - 0.5)  # origin
    return jnp.where(x > 0.5, roots, 0)


@runs_in("jax")
def jax_cleaned_nan_before_the_real_one(x):
    cleaned = jnp.nan_to_num(jnp.sqrt(x))  # decoy
    return jnp.log(cleaned - 1)  # origin


@runs_in("jax", "float16")
def jax_squares_in_half_precision(x):
    squares = x * x  # origin
    return squares / squares.mean()


@runs_in("jax")
def slope_inside_scan(x):
    def step(state, row):
        root = jnp.sqrt(jnp.abs(row))  # origin
        return state + root, None

    return jax.lax.scan(step, jnp.zeros(3), x)[0]


@runs_in("jax")
def a_matrix_that_is_not_positive_definite(x):
    gram = x @ x.T - 10 * jnp.eye(2)
    factor = jnp.linalg.cholesky(gram)  # origin
    return factor.sum()
