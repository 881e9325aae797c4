"""C++ names from a model's own, which may be any text."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import resources
from itertools import count
from string import Template

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
requires restrict return short signed sizeof static static_assert static_cast struct switch template this thread_local
throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq"""
# The macros in lower case of compilers and C libraries, and the namespaces that the code uses.
_TAKEN = """alloca assert be16toh camp complex errno htobe16 i386 interface issubnormal linux major math_errhandling
minor offsetof sa_handler sa_sigaction sched_priority si_addr si_band si_fd si_int si_pid si_ptr si_status si_uid
si_value small st_atime st_ctime st_mtime std stderr stdin stdout unix va_arg va_end va_start"""
KEYWORDS = frozenset(f"{_KEYWORDS} {_TAKEN}".split())
_OURS = """abs acos alignment arena asin asinh atan atan2 cbrt ceil copysign cos direct erf erfc exp expm1
floor flushing fmod forward half infinity inexact large log log1p lowest main mask memory needs not_a_number padded fits
page pow simd sin sizes stamp status tan tanh team tensors threads trunc values weights workspace workspace_size
file_bytes first_offset checksum_offset most_threads gpu_blocks gpu_block_threads copy_failed
size_times size_over size_rest size_min size_max"""
_LONGEST = 56


def template(name: str) -> Template:
    return Template((resources.files(__package__) / "templates" / name).read_text())


@cache
def _reserved() -> frozenset[str]:
    """With the functions and types that the templates define."""
    texts = (template(each).template for each in ("simd.hpp.txt", "openmp.txt", "raja.txt", "interface.txt"))
    code = re.sub(r"//.*", "", "\n".join(texts))
    return KEYWORDS | {*_OURS.split(), *re.findall(r"^\S.*?\b([a-z]\w+)\(", code, re.M), *re.findall(r"\w+_t\b", code)}


def word(text: str, otherwise: str) -> str:
    """In lower case, which keeps it clear of most macros. Of a long path, the end says the most."""
    name = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    name = name[-_LONGEST:].partition("_")[2] or name[-_LONGEST:] if len(name) > _LONGEST else name
    return name if name[:1].isalpha() else "_".join(filter(None, [otherwise, name]))


def comment(text: str) -> str:
    """No character is left that could end the comment, or carry it on to the next line."""
    return "// " + re.sub(r"[^A-Za-z0-9 _.,:;()\[\]<>=+*/'-]|(?<=\*)/", "_", text)


class Names:
    """Those of one scope, which hide none of the scope around it."""

    def __init__(self, around: Iterable[str] = ()) -> None:
        self.taken = {*_reserved(), *around}
        self._counts: dict[str, count[int]] = {}

    def fresh(self, name: str, *, numbered: bool = False) -> str:
        numbers = self._counts.setdefault(name, count(1 if numbered else 2))
        found = name + "_" * (name in _reserved())
        while numbered or found in self.taken:
            found, numbered = f"{name}_{next(numbers)}", False
        self.taken.add(found)
        return found
