"""Prints vector instructions in the vector extensions of GCC and Clang.

Float arithmetic keeps its operators. Everything else is a small function named for its type, such as `f32x8_load`,
whose plain body is right on any processor. `_INTRINSICS` has quicker bodies for some.
"""

import textwrap
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from sentei.codegen import c_expressions as scalars
from sentei.codegen.builder import BOOL, FLOAT, INT32
from sentei.codegen.c_expressions import Binding, Expression, Use, call, type_name
from sentei.codegen.c_text import INDENT, wrapped
from sentei.codegen.ir import Type, Value

# targets/c/templates/vectors.jinja defines the conditions, and includes the compiler's headers.
_INTRINSICS: dict[str, dict[str, str]] = {
    "USE_SSE2": {
        "f32x4_sqrt": "return _mm_sqrt_ps(a);",
        "f32x4_opaque": '__asm__("" : "+x"(a)); return a;',
        "i16x8_from_i8": "return (i16x8)_mm_unpacklo_epi8(LOW_HALF(a), LOW_HALF(a)) >> 8;",
        "i32x4_from_i16": "return (i32x4)_mm_unpacklo_epi16(LOW_HALF(a), LOW_HALF(a)) >> 16;",
        "i32x4_dot_pairs": "return c + (i32x4)_mm_madd_epi16((__m128i)a, (__m128i)b);",
    },
    "USE_AVX2": {
        "f32x8_fma": "return _mm256_fmadd_ps(a, b, c);",
        "f32x8_sqrt": "return _mm256_sqrt_ps(a);",
        "f32x8_opaque": '__asm__("" : "+x"(a)); return a;',
        "f32x8_load_first": "return _mm256_maskload_ps(from, FIRST_OF_8(count));",
        "i32x8_dot_pairs": "return c + (i32x8)_mm256_madd_epi16((__m256i)a, (__m256i)b);",
        "i32x8_from_i16": "return (i32x8)_mm256_cvtepi16_epi32((__m128i)a);",
        "i16x16_from_i8": "return (i16x16)_mm256_cvtepi8_epi16((__m128i)a);",
    },
    "USE_AVX512": {
        "f32x16_fma": "return _mm512_fmadd_ps(a, b, c);",
        "f32x16_sqrt": "return _mm512_sqrt_ps(a);",
        "f32x16_opaque": '__asm__("" : "+v"(a)); return a;',
        "f32x16_load_first": "return _mm512_maskz_loadu_ps(FIRST_OF_16(count), from);",
        "f32x16_store_first": "_mm512_mask_storeu_ps(to, FIRST_OF_16(count), a);",
        "i32x16_dot_pairs": "return c + (i32x16)_mm512_madd_epi16((__m512i)a, (__m512i)b);",
        "i16x16_load_first": "return (i16x16)_mm256_maskz_loadu_epi16(FIRST_OF_16(count), from);",
        "i16x16_store_first": "_mm256_mask_storeu_epi16(to, FIRST_OF_16(count), (__m256i)a);",
        "i16x16_from_i32": "return (i16x16)_mm512_maskz_cvtepi32_epi16(0xFFFF, (__m512i)a);",
        "i32x16_from_i16": "return (i32x16)_mm512_cvtepi16_epi32((__m256i)a);",
        "i16x32_from_i8": "return (i16x32)_mm512_cvtepi8_epi16((__m256i)a);",
    },
    "USE_NEON": {
        "f32x4_fma": "return vfmaq_f32(c, a, b);",
        "f32x4_sqrt": "return vsqrtq_f32(a);",
        "f32x4_opaque": '__asm__("" : "+w"(a)); return a;',
        "i32x4_from_i8": "return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32((int32_t)a))));",
        "i32x4_from_i16": "return vmovl_s16(a);",
    },
}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shift_left": "<<"}


class Vectors:
    """Adds each type and function to `definitions` when it is first needed."""

    def __init__(self, definitions: dict[str, str], use: Use) -> None:
        self.definitions, self.use = definitions, use

    def name(self, type: Type) -> str:
        """Of a scalar type too. A vector of bools has int32 lanes, each 0 or -1."""
        if type.lanes == 1:
            return type_name(type.dtype)
        dtype = INT32 if type.dtype == BOOL else type.dtype
        name, size = f"{dtype.kind}{8 * dtype.itemsize}x{type.lanes}", dtype.itemsize * type.lanes
        self.definitions.setdefault(name, f"typedef {type_name(dtype)} {name} __attribute__((vector_size({size})));")
        return name

    def splat(self, type: Type, x: Expression) -> Expression:
        body = self._lanes(type, lambda i: _as_lane(type, "x"))
        return call(self._function(type, "splat", [f"{type_name(type.dtype)} x"], body), x)

    def count_from(self, type: Type, first: Expression) -> Expression:
        body = self._lanes(type, lambda i: f"({type_name(type.dtype)})(first + {i})")
        return call(self._function(type, "count_from", ["int first"], body), first)

    def load(self, type: Type, address: Expression, count: Expression, stride: Expression) -> Expression:
        job, parameters, extras = _access(type, "load", count, stride)
        body: Iterable[str]
        if extras:
            step = " * stride" * (len(extras) > 1)
            body = self._lanes(type, lambda i: f"count > {i} ? {_as_lane(type, f'from[{i}{step}]')} : 0")
        else:
            body = [f"{self.name(type)} a;", "__builtin_memcpy(&a, from, sizeof a);", "return a;"]
        function = self._function(type, job, [f"const {type_name(type.dtype)} *from", *parameters], body)
        return call(function, address, *extras)

    def store(
        self, type: Type, address: Expression, x: Expression, count: Expression, stride: Expression
    ) -> Expression:
        job, parameters, extras = _access(type, "store", count, stride)
        if len(extras) > 1:
            body = [f"if (count > {i}) to[{i} * stride] = a[{i}];" for i in range(type.lanes)]
        elif extras:
            body = [f"if (count > 0) __builtin_memcpy(to, &a, count < {type.lanes} ? count * sizeof *to : sizeof a);"]
        else:
            body = ["__builtin_memcpy(to, &a, sizeof a);"]
        parameters = [f"{type_name(type.dtype)} *to", f"{self.name(type)} a", *parameters]
        return call(self._function(type, job, parameters, body, "void"), address, x, *extras)

    def gather(self, type: Type, element: np.dtype, table: Expression, places: Expression) -> Expression:
        """A word from each place, however narrow the table's elements are."""
        body = self._lanes(type, lambda i: f"{self.use('load_word')}(table + places[{i}])")
        parameters = [f"const {type_name(element)} *table", f"{self.name(type)} places"]
        return call(self._function(type, f"gather_{_short(element)}", parameters, body), table, places)

    def instruction(self, value: Value, args: list[Expression]) -> Expression:
        """Any instruction that reads nothing but its arguments, and takes or gives a vector."""
        op, type, source = value.op, value.type, value.args[-1].type
        if op == "splat":
            return self.splat(type, *args)
        if op == "bitcast":
            return Expression(f"({self.name(type)}){args[0].within(Binding.UNARY)}", Binding.UNARY)
        if op == "shuffle" and type.lanes == 1:
            lane = Expression(f"{args[0].within(Binding.ATOM)}[{value.detail[0]}]")
            return scalars.cast(lane, BOOL) if type.dtype == BOOL else lane
        if op == "neg":
            return scalars.negated(*args)
        if op in scalars.OPERATORS and (type.dtype == FLOAT or op not in _WRAPPING):
            return scalars.infix(op, *args)
        job, body = self._body(value, source)
        parameters = [f"{self.name(x.type)} {letter}" for x, letter in zip(value.args, "abc", strict=False)]
        owner = source if op in scalars.COMPARISONS else type
        return call(self._function(owner, job, parameters, body, self.name(type)), *args)

    def _body(self, value: Value, source: Type) -> tuple[str, Iterable[str]]:
        """The function's job, as its name gives it, and its statements on the arguments a, b and c."""
        op, type, name = value.op, value.type, self.name(value.type)
        width = 4 if source.dtype == BOOL else source.dtype.itemsize

        def like(kind: str) -> str:
            return self.name(Type(np.dtype(f"{kind}{width}"), source.lanes))

        def converted(text: str, to: str) -> str:
            return f"__builtin_convertvector({text}, {to})"

        match op:
            case "shuffle":
                job = f"at_{value.detail[0]}_of_{source.lanes}"
                assert value.detail == list(range(value.detail[0], value.detail[0] + type.lanes))
                return job, self._lanes(type, lambda i: f"a[{value.detail[i]}]")
            case "convert" if source.dtype == FLOAT and value.detail != "fits":
                whole = self.use(f"to_int{max(32, 8 * type.dtype.itemsize)}")
                return "from_any_f32", self._lanes(type, lambda i: f"({type_name(type.dtype)}){whole}(a[{i}])")
            case "convert" if type.dtype.itemsize > source.dtype.itemsize and source.dtype != BOOL:
                # GCC finds its widening instructions in this form, and not in the builtin.
                return f"from_{_short(source.dtype)}", self._lanes(type, lambda i: f"a[{i}]")
            case "convert":
                op, result = f"from_{_short(source.dtype)}", converted("-a" if source.dtype == BOOL else "a", name)
            case "sqrt":
                return op, self._lanes(type, lambda i: f"{self.use('square_root')}(a[{i}])")
            case "opaque":
                return op, [f"volatile {name} kept = a;", "return kept;"]
            case "select":
                mask = "a" if width == 4 else converted("a", like("i"))
                result = f"(({like('i')})b & {mask}) | (({like('i')})c & ~{mask})"
            case "abs":
                result = f"({like('i')})a & INT32_MAX"
            case "fma":
                result = "a * b + c"
            case "dot_pairs":
                low = [f"(({name})(({like('u')}){x} << 16) >> 16)" for x in "ab"]
                result = f"c + {low[0]} * {low[1]} + (({name})a >> 16) * (({name})b >> 16)"
            case _ if op in _WRAPPING:
                result = f"({like('u')})a {_WRAPPING[op]} ({like('u')})b"
            case _:
                result = f"a {scalars.COMPARISONS[op]} b"
                result = result if width == 4 else converted(result, name)
        return op, [f"return ({name})({result});"]

    def _lanes(self, type: Type, lane: Callable[[int], str]) -> Iterator[str]:
        """The lines that return a vector, given the text of each lane. Only a function's first use makes them."""
        text = wrapped(f"return ({self.name(type)}){{", [lane(i) for i in range(type.lanes)], "};", INDENT)
        yield from textwrap.dedent(text).splitlines()

    def _function(self, type: Type, job: str, parameters: list[str], body: Iterable[str], result: str = "") -> str:
        name = f"{f'boolx{type.lanes}' if type.dtype == BOOL else self.name(type)}_{job}"
        if name not in self.definitions:
            lines = [INDENT + line for line in body]
            quicker = [(condition, rows[name]) for condition, rows in _INTRINSICS.items() if name in rows]
            if quicker:
                branches = [f"#{'el' * bool(i)}if defined({x})\n{INDENT}{text}" for i, (x, text) in enumerate(quicker)]
                lines = [*branches, "#else", *lines, "#endif"]
            head = wrapped(f"INLINE {result or self.name(type)} {name}(", parameters, ")")
            self.definitions[name] = "\n".join([head, "{", *lines, "}"])
        return name


def _short(dtype: np.dtype) -> str:
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def _as_lane(type: Type, text: str) -> str:
    return f"-{text}" if type.dtype == BOOL else text


def _access(type: Type, verb: str, count: Expression, stride: Expression) -> tuple[str, list[str], list[Expression]]:
    """The job of a load or store, and its further parameters and arguments."""
    if stride.text != "1" or type.dtype == BOOL:  # a bool is a byte in memory, so it moves lane by lane
        return f"{verb}_apart", ["int count", "int stride"], [count, stride]
    return (verb, [], []) if count.text == str(type.lanes) else (f"{verb}_first", ["int count"], [count])
