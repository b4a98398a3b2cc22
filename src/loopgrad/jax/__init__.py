"""loopgrad inside JAX. It needs the ``jax`` extra, and ``import loopgrad`` does not import it.

Importing this package also registers every layer as a JAX pytree, so that Optax can update it.
"""

from loopgrad.runtime.extras import require

require("jax", "jax")

from loopgrad.jax.flow import gradient_flow  # noqa: E402
from loopgrad.jax.jitting import jit, report  # noqa: E402
from loopgrad.jax.offload import LoopReport  # noqa: E402
from loopgrad.jax.wrapped import wrap  # noqa: E402

__all__ = ["LoopReport", "gradient_flow", "jit", "report", "wrap"]
