"""What a processor offers the kernels. Kernels read these fields, and never ask which processor it is."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Machine:
    name: str
    lanes: int  # float32 values in a vector; 1 for scalar code
    tiles: tuple[tuple[int, int], ...]  # the (rows, vectors) blocks of a matrix product that fit the registers
    chains: int  # independent sums that keep the multiply-add units busy
    unroll: int  # multiply-adds in the body of an inner loop
    fused_multiply_add: bool  # a * b + c is one instruction, and no slower than two
    rounds: bool = True  # there are instructions for floor, round and square root
    near_cache: int = 0  # bytes of the first-level data cache; 0 for none
    cache: int = 0  # bytes of the second level
    recurrent_rows: int = 1  # steps times sequences whose input products are taken together
    printed: bool = False  # the code is printed as C, for people to read and for a compiler with flags of their choice
    load_runs: bool = False  # a load is quicker straight after another
    masks: bool = False  # a load of some lanes is as quick as a load of all
    pairs: bool = False  # one vector instruction multiplies int16 and adds neighbouring products
    dsp: bool = False  # a scalar instruction does that, and others unpack bytes, saturate, and multiply 32 bits by 16
    few_registers: bool = False  # most instructions reach only eight
    integer_tiles: tuple[tuple[int, int], ...] = ()  # where they differ from `tiles`
    integer_unroll: int = 0  # and from `unroll`

    @property
    def alignment(self) -> int:
        """Of buffers, in bytes. A vector is slower where it straddles two cache lines."""
        return 64 if self.lanes > 1 else 4


AVX512 = Machine("avx512", 16, ((6, 4), (8, 3), (8, 2), (12, 1)), 8, 48, True, True, 48 << 10, 1 << 20, 96, pairs=True)
AVX512 = replace(AVX512, masks=True)
AVX2 = Machine("avx2", 8, ((4, 3), (6, 2), (10, 1)), 8, 24, True, True, 32 << 10, 512 << 10, 96, pairs=True)
AVX2 = replace(AVX2, integer_tiles=((3, 3), (6, 2), (10, 1)))  # a product of pairs needs a register of its own
SSE = Machine("sse", 4, ((3, 3), (5, 2), (8, 1)), 6, 24, False, False, 32 << 10, 256 << 10, 90, pairs=True)
NEON = Machine("neon", 4, ((5, 4), (6, 3), (8, 2), (10, 1)), 12, 48, True, True, 64 << 10, 512 << 10, 90)
