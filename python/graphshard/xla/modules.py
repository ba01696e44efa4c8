"""A StableHLO module as a JAX function, which each device of the mesh runs on its shards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding

from graphshard.errors import ModelError
from graphshard.xla.manifest import Module, Port
from graphshard.xla.shards import Shards, dtype_of, spec_of

MODULE = Primitive("graphshard_module")
MODULE.multiple_results = True


def result_types(*arguments: Any, module: "Compiled") -> list[Any]:
    return [jax.core.ShapedArray(tuple(p.shape), dtype_of(p.dtype)) for p in module.results]


def lowered(context: Any, *arguments: Any, module: "Compiled") -> Any:
    outer = context.module_context
    try:
        parsed = ir.Module.parse(module.read_text(), context=outer.context)
    except (ir.MLIRError, OSError) as error:
        raise ModelError(f"{module.source}: it is no valid module: {str(error)[:2000]}") from None
    types = ir.SymbolTable(parsed.operation)["main"].type.results
    name = mlir.merge_mlir_modules(
        outer.module, "graphshard", parsed, dst_symtab=outer.symbol_table
    )
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(arguments)).results


MODULE.def_abstract_eval(result_types)
mlir.register_lowering(MODULE, lowered)


def by_key(ports: Sequence[Port], values: Sequence[Any]) -> dict[str, Any]:
    return {port.key: value for port, value in zip(ports, values, strict=True)}


class Compiled:
    """`function` maps the inputs, the state that stays and the state that changes to the outputs,
    the changed state, and the number of the first check that has failed."""

    def __init__(self, module: Module, mesh: Mesh, shards: Mapping[int, Shards]) -> None:
        self._module, self._mesh, self._shards = module, mesh, shards
        self.source, self.results, self.checks = (
            module.file or "program",
            module.results,
            module.checks,
        )
        changed = {port.key for port in module.results}
        self.inputs = [port for port in module.arguments if port.kind == "input"]
        state = [port for port in module.arguments if port.kind != "input"]
        self.read = [port for port in state if port.key not in changed]
        self.written = [port for port in state if port.key in changed]
        self.input_shardings = [self.sharding_of(port) for port in self.inputs]
        groups = self.inputs, self.read, self.written
        shardings = tuple([self.sharding_of(port) for port in ports] for ports in groups)
        self.function: Callable[..., Any] = jax.jit(
            self._run, in_shardings=shardings, donate_argnums=2, keep_unused=True
        )

    def read_text(self) -> str:
        file = self._module.file
        return file.read_text(encoding="utf-8") if file else self._module.text or ""

    def sharding_of(self, port: Port) -> NamedSharding:
        if port.kind == "variable":
            return self._shards[int(port.name)].sharding
        return NamedSharding(self._mesh, spec_of(port.axes))

    def _run(self, inputs: Sequence[Any], read: Sequence[Any], written: Sequence[Any]) -> Any:
        given = by_key((*self.inputs, *self.read, *self.written), (*inputs, *read, *written))
        arguments = self._module.arguments
        # XLA fails on a `shard_map` whose operands are all empty, so those are made within.
        passed = [port for port in arguments if 0 not in port.shape]

        def run_module(*shards: Any) -> tuple[Any, ...]:
            own = by_key(passed, shards)
            operands = (
                jnp.zeros(port.shape, dtype_of(port.dtype)) if 0 in port.shape else own[port.key]
                for port in arguments
            )
            return tuple(MODULE.bind(*operands, module=self))

        on_each_device = jax.shard_map(
            run_module,
            mesh=self._mesh,
            in_specs=tuple(self.sharding_of(port).spec for port in passed),
            out_specs=tuple(self.sharding_of(port).spec for port in self.results),
            check_vma=False,
        )
        values = on_each_device(*(given[port.key] for port in passed))
        made = by_key(self.results, values)
        outputs = [made[port.key] for port in self.results if port.kind == "output"]
        return outputs, [made[port.key] for port in self.written], made.get("failure/0")
