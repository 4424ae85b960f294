"""The older x86 processors that a newer one can imitate, by the names of their rows."""

from dataclasses import dataclass

from llvmlite.binding import get_host_cpu_features

NATIVE = frozenset(feature for feature, present in get_host_cpu_features().items() if present)


@dataclass(frozen=True)
class InstructionSet:
    title: str
    processor: str
    features: str
    """As LLVM names them."""
    onednn: str
    mkl: str

    @property
    def available(self) -> bool:
        return NATIVE.issuperset(self.features.split())

    @property
    def wide(self) -> bool:
        return "avx512f" in self.features.split()

    @property
    def environment(self) -> dict[str, str]:
        """The libraries read these as they start. OpenVINO obeys oneDNN's."""
        return {
            "NUMBA_CPU_NAME": self.processor,
            "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in self.features.split()),
            "ONEDNN_MAX_CPU_ISA": self.onednn,
            "ATEN_CPU_CAPABILITY": "avx512" if self.wide else "avx2",
            "MKL_ENABLE_INSTRUCTIONS": self.mkl,
        }


_HASWELL = "64bit cmov cx16 sse sse2 sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 lzcnt movbe"
_ALDER_LAKE = f"{_HASWELL} adx prfchw gfni avxvnni"
_SKYLAKE = f"{_HASWELL} adx prfchw avx512f avx512cd avx512bw avx512dq avx512vl"
_CASCADE_LAKE = f"{_SKYLAKE} avx512vnni"

INSTRUCTION_SETS = {
    "avx2": InstructionSet("AVX2 only", "haswell", _HASWELL, "AVX2", "AVX2"),
    "avx-vnni": InstructionSet("AVX2 with VNNI", "alderlake", _ALDER_LAKE, "AVX2_VNNI", "AVX2_E1"),
    "avx512": InstructionSet("AVX-512 only", "skylake-avx512", _SKYLAKE, "AVX512_CORE", "AVX512"),
    "avx512-vnni": InstructionSet("AVX-512 with VNNI", "cascadelake", _CASCADE_LAKE, "AVX512_CORE_VNNI", "AVX512_E1"),
}
