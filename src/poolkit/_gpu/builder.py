"""The code of one thread block: phases, with a barrier between each two.

Only shared memory carries values from one phase to the next. That is all it takes for the tests
to run the same kernels on a CPU, with each phase as a loop over the threads.
"""

from collections.abc import Callable

from poolkit._ir.builder import VOID, Builder
from poolkit._ir.convert import half_type
from poolkit._ir.pointer import SHARED, Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import F32, I16, I32, I64, MASK, U8, Number, Type, Value, shuffle

MAX_THREADS = 256
WARP = 32
WORD = 4
CHUNK = 16
SECTOR = 32
LINE = 128


class PtxBuilder(Builder):
    def __init__(self, target: Target, wide: bool) -> None:
        super().__init__(target, wide)
        self._words = self._phases = 0
        self._copying = False

    def kernel(self, symbol: str) -> str:
        self.declare(f"%Words = type {{[{self._words} x i64]}}")
        signature = f"ptx_kernel void @{symbol}(%Words %words)"
        # Here and in `phase` the spelling is LLVM 20's, which later versions upgrade.
        limit = f'!1 = !{{ptr @{symbol}, !"maxntidx", i32 {MAX_THREADS}}}'
        return f"{self.module(signature)}!nvvm.annotations = !{{!1}}\n{limit}\n"

    def word(self, number: int) -> Value:
        self._words = max(self._words, number + 1)
        return self.pure(I64, f"extractvalue %Words %words, 0, {number}")

    def _register(self, name: str, limit: Number) -> Value:
        self.declare(f"declare i32 @llvm.nvvm.read.ptx.sreg.{name}.x()")
        register = self.pure(I32, f"call i32 @llvm.nvvm.read.ptx.sreg.{name}.x()")
        return register.assume(0, limit - 1).to(self.index_type)

    def block_id(self, blocks: Number) -> Value:
        """This block's index, in a launch of so many."""
        return self._register("ctaid", blocks)

    @property
    def shared(self) -> Pointer:
        self.declare(f"@shared = external addrspace(3) global [0 x i8], align {LINE}")
        return Pointer.named(self, "@shared", SHARED, CHUNK)

    def phase(self, threads: Number, body: Callable[[Value], object]) -> None:
        """`body(thread)` on each thread, after all that earlier phases did."""
        if self._phases:
            self._call("barrier0")
        self._phases += 1
        body(self._register("tid", threads))
        if self._copying:
            self._call("cp.async.wait.all")
            self._copying = False

    def fetch(self, to: Pointer, source: Pointer) -> None:
        """Copy an aligned chunk into shared memory, by the end of the phase."""
        if self.target.name == "sm_75":
            to.store(source.load(U8.times(CHUNK)))
        else:
            self._call("cp.async.cg.shared.global.16", to.value, source.value)
            self._copying = True

    def _call(self, name: str, *arguments: Value) -> None:
        self.declare(f"declare void @llvm.nvvm.{name}({', '.join(str(a.type) for a in arguments)})")
        listed = ", ".join(f"{{{n}.type}} {{{n}.name}}" for n in range(len(arguments)))
        self.effect(VOID, f"call void @llvm.nvvm.{name}({listed})", *arguments)

    def _assembly(self, type: Type, text: str, *operands: Value, ordered: bool = False) -> Value:
        """PTX on one lane at a time. LLVM keeps `ordered` instructions in the order written."""
        types = [type, *(operand.type for operand in operands)]
        constraints = "=" + ",".join(_REGISTERS[each.bits] for each in types)
        listed = ", ".join(f"{{{n}.type}} {{{n}.name}}" for n in range(len(operands)))
        call = f'call {type} asm{" sideeffect" * ordered} "{text}", "{constraints}"({listed})'
        emit = self.effect if ordered else self.pure
        lanes = range(max(operand.lanes for operand in operands))
        results = [
            emit(type, f"{call} nounwind memory(none)", *[each.lane(n) for each in operands])
            for n in lanes
        ]
        return shuffle(results, list(lanes))

    def opaque(self, value: Value) -> Value:
        # Else its loads sink into the branch too, and are no longer in flight together.
        word = Type("int", min(value.type.size * 8, 32))
        if word.bits == 8:
            return value
        kept = self._assembly(word, f"mov.b{word.bits} $0, $1;", value.bitcast(word), ordered=True)
        return kept.bitcast(value.type.times(1))

    def add_where(self, mask: Value, total: Value, term: Value) -> Value:
        # LLVM would finish one sum after another, with every shared mask alive meanwhile.
        kind = f"f{total.type.bits}"
        text = f".reg .{kind} t; mov.{kind} t, $2; @$1 add.rn.{kind} t, t, $3; mov.{kind} $0, t;"
        scalar = total.type.times(1)
        return self._assembly(scalar, "{{" + text + "}}", mask, total, term, ordered=True)

    def reciprocal(self, number: Value) -> Value:
        return self._assembly(F32, "rcp.approx.ftz.f32 $0, $1;", number)

    def small_equal(self, a: Value, b: Value) -> Number:
        # As 16-bit floats they are compared two at a time.
        template = f"fcmp oeq {half_type('half', a.lanes)} {{0.name}}, {{1.name}}"
        return self.pure(MASK.times(a.lanes), template, *[self._as_half("half", v) for v in (a, b)])

    def byte_extreme(self, name: str, a: Value, b: Value) -> Value:
        # A pair's upper byte decides its order, so the lower one need not be cleared.
        words = [vector.bitcast(I32) for vector in (a, b)]
        odd = self._pair_extreme(name, *words)
        even = self._pair_extreme(name, *[word << 8 for word in words])
        count = a.lanes
        picks = [n + 1 if n % 2 == 0 else count + n for n in range(count)]
        return shuffle([vector.bitcast(a.type) for vector in (even, odd)], picks)

    def _pair_extreme(self, name: str, a: Value, b: Value) -> Value:
        return self._assembly(I32, f"{name[1:]}.{name[0]}16x2 $0, $1, $2;", a, b)

    def _as_half(self, half: str, bits: Value) -> Value:
        return self.pure(
            bits.type, f"bitcast {{0.type}} {{0.name}} to {half_type(half, bits.lanes)}", bits
        )

    def half_extreme(self, name: str, half: str, a: Value, b: Value) -> Value:
        type = half_type(half, a.lanes)
        function = f"@llvm.{name}.{f'v{a.lanes}' * (a.lanes > 1)}{_PTX_NAMES[half]}"
        self.declare(f"declare {type} {function}({type}, {type})")
        template = f"call {type} {function}({type} {{0.name}}, {type} {{1.name}})"
        result = self.pure(a.type, template, self._as_half(half, a), self._as_half(half, b))
        return self.pure(a.type, f"bitcast {type} {{0.name}} to {a.type}", result)

    def half_from_zero(self, adds: bool, half: str, a: Value) -> Value:
        type = half_type(half, a.lanes)
        template = f"{'fadd' if adds else 'fsub'} {type} zeroinitializer, {{0.name}}"
        result = self.pure(a.type, template, self._as_half(half, a))
        return self.pure(a.type, f"bitcast {type} {{0.name}} to {a.type}", result)

    def half_test(self, test: str, half: str, a: Value, b: Value) -> Value:
        if a.lanes == 1 or (half == "bfloat" and self.target.name == "sm_80"):
            order = "u" + test[:2] if test.endswith("u") else "o" + test
            template = f"fcmp {order} {half_type(half, a.lanes)} {{0.name}}, {{1.name}}"
            halves = self._as_half(half, a), self._as_half(half, b)
            return self.pure(MASK.times(a.lanes), template, *halves).spread(I16)
        # LLVM would compare into two predicates, and then select each half on its own.
        text = f"set.{test}.u32.{_PTX_NAMES[half]}x2 $0, $1, $2;"
        return self._assembly(I32, text, a.bitcast(I32), b.bitcast(I32)).bitcast(I16)


_REGISTERS = {1: "b", 16: "h", 32: "r", 64: "l"}
_PTX_NAMES = {"half": "f16", "bfloat": "bf16"}
