"""Every rewrite and compiler option. A plain function goes in, and a faster one comes out.

Under `ex.plain()` each of these gives the function back as it was written.
"""

from estimax.accelerate.compiler import Purpose, compiled
from estimax.accelerate.float32 import in_float32
from estimax.accelerate.stand_ins import faster

__all__ = ["Purpose", "compiled", "faster", "in_float32"]
