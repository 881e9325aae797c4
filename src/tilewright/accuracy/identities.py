"""Identities of real numbers. A right side is defined wherever its left is, except at isolated points."""

from tilewright.egraph.rules import both_ways, one_way
from tilewright.egraph.signs import SIGN_RULES

# Those that shorten come first, so that a round cancels what it can before it spends nodes.
_CANCELLING = """
a + 0 == a
a - 0 == a
0 - a == -a
a - a == 0
a + -a == 0
a * 0 == 0
a * 1 == a
a * -1 == -a
a / 1 == a
a / -1 == -a
0 / a == 0
a / a == 1
-(-a) == a
(a + b) - a == b
(a - b) - a == -b
a - (a + b) == -b
a - (a - b) == b
(a - b) + b == a
(a + b) - (a + c) == b - c
(a + b) - (a - c) == b + c
(a - b) - (a + c) == -(b + c)
(a - b) - (a - c) == c - b
(a + b) + (c - b) == a + c
(a * b) / a == b
(a / b) * b == a
a / (a * b) == 1 / b
(a * b) / (a * c) == b / c
(a / c) / (b / c) == a / b
a + a == 2 * a
abs(a) == a if a >= 0
abs(a) == -a if a <= 0
abs(-a) == abs(a)
abs(a) * abs(a) == a * a
abs(a) / a == copysign(1, a)
a / abs(a) == copysign(1, a)
sqrt(a) * sqrt(a) == a
sqrt(a * a) == abs(a)
a / sqrt(a) == sqrt(a)
cbrt(a) * (cbrt(a) * cbrt(a)) == a
cbrt(a * (a * a)) == a
exp(log(a)) == a
log(exp(a)) == a
log1p(expm1(a)) == a
expm1(log1p(a)) == a
exp(log1p(a)) == 1 + a
sin(asin(a)) == a
cos(acos(a)) == a
tan(atan(a)) == a
sin(a) * sin(a) + cos(a) * cos(a) == 1
cosh(a) * cosh(a) - sinh(a) * sinh(a) == 1
a ** 0 == 1
a ** 1 == a
1 ** a == 1
a ** 2 == a * a
a ** 3 == a * (a * a)
a ** 4 == (a * a) * (a * a)
a ** -1 == 1 / a
a ** -2 == 1 / (a * a)
a ** 0.5 == sqrt(a)
a ** -0.5 == 1 / sqrt(a)
a ** 1.5 == a * sqrt(a)
a ** (1 / 3) == cbrt(a)
math.e ** a == exp(a)
sin(pi) == 0
cos(pi) == -1
log(math.e) == 1
"""

_LIBRARY_FUNCTIONS = """
exp(a) - 1 == expm1(a)
exp(a) + -1 == expm1(a)
1 - exp(a) == -expm1(a)
expm1(a) == exp(a) - 1
log(1 + a) == log1p(a)
log(a) == log1p(a - 1)
log1p(a) == log(1 + a)
sqrt(a * a + b * b) == hypot(a, b)
sqrt(a * a + b) == hypot(a, sqrt(b)) if b >= 0
sqrt(a + b) == hypot(sqrt(a), sqrt(b)) if a >= 0 and b >= 0
hypot(a, b) == sqrt(a * a + b * b)
a * b + c == fma(a, b, c)
a * b - c == fma(a, b, -c)
c - a * b == fma(-a, b, c)
fma(a, b, c) == a * b + c
exp(a) - exp(-a) == 2 * sinh(a)
exp(a) + exp(-a) == 2 * cosh(a)
sinh(a) == (expm1(a) - expm1(-a)) / 2
cosh(a) == (exp(a) + exp(-a)) / 2
sinh(a) / cosh(a) == tanh(a)
cosh(a) / sinh(a) == 1 / tanh(a)
tanh(a) == sinh(a) / cosh(a)
(exp(a) - exp(-a)) / (exp(a) + exp(-a)) == tanh(a)
expm1(a) / (exp(a) + 1) == tanh(a / 2)
log(a + sqrt(a * a + 1)) == asinh(a)
log(a + sqrt(a * a - 1)) == acosh(a)
log((1 + a) / (1 - a)) == 2 * atanh(a)
1 - erf(a) == erfc(a)
1 + erf(a) == erfc(-a)
1 - erfc(a) == erf(a)
"""

_EXPONENTIALS = """
exp(a) * exp(b) == exp(a + b)
exp(a) / exp(b) == exp(a - b)
exp(a + b) == exp(a) * exp(b)
exp(a - b) == exp(a) / exp(b)
exp(-a) == 1 / exp(a)
a / exp(b) == a * exp(-b)
exp(2 * a) == exp(a) * exp(a)
sqrt(exp(a)) == exp(a / 2)
exp(a) ** b == exp(a * b)
exp(a) - exp(b) == exp(b) * expm1(a - b)
exp(a) - exp(b) == -(exp(a) * expm1(b - a))
exp(a) + b == exp(a) * (1 + b * exp(-a))
exp(a) / (exp(a) + b) == 1 / (1 + b * exp(-a))
expm1(a) == -(exp(a) * expm1(-a))
expm1(2 * a) == expm1(a) * (exp(a) + 1)
log(1 + exp(a)) == fmax(a, 0) + log1p(exp(-abs(a)))
log(exp(a) + exp(b)) == fmax(a, b) + log1p(exp(-abs(a - b)))
log(a * b) == log(abs(a)) + log(abs(b))
log(a / b) == log(abs(a)) - log(abs(b))
log(a / b) == log1p((a - b) / b)
log(1 / a) == -log(a)
log(a) - log(b) == log(a / b)
log(a) + log(b) == log(a * b)
log(sqrt(a)) == log(a) / 2
log(a ** b) == b * log(abs(a))
exp(b * log(a)) == a ** b
a ** b == exp(b * log(a)) if a > 0
a ** b - 1 == expm1(b * log(a)) if a > 0
(1 + a) ** b == exp(b * log1p(a))
a ** (b + c) == a ** b * a ** c if a > 0
a ** (b - c) == a ** b / a ** c if a > 0
a ** (-b) == 1 / a ** b
a ** b * a ** c == a ** (b + c)
a ** b * a == a ** (b + 1)
a ** c * b ** c == (a * b) ** c
a ** c / b ** c == (a / b) ** c
(a * b) ** c == a ** c * b ** c if a >= 0 and b >= 0
(a ** b) ** c == a ** (b * c) if a > 0
cosh(a) - 1 == 2 * (sinh(a / 2) * sinh(a / 2))
1 - tanh(a) == 2 / (1 + exp(2 * a))
1 + tanh(a) == 2 / (1 + exp(-2 * a))
1 - tanh(a) * tanh(a) == 1 / cosh(a) / cosh(a)
sinh(-a) == -sinh(a)
cosh(-a) == cosh(a)
tanh(-a) == -tanh(a)
"""

_ROOTS = """
sqrt(a * b) == sqrt(abs(a)) * sqrt(abs(b))
sqrt(a / b) == sqrt(abs(a)) / sqrt(abs(b))
sqrt(a) * sqrt(b) == sqrt(a * b)
sqrt(a) / sqrt(b) == sqrt(a / b)
sqrt(a) - sqrt(b) == (a - b) / (sqrt(a) + sqrt(b))
sqrt(a * a + b) == abs(a) * sqrt(1 + b / a / a) if a != 0
cbrt(a * b) == cbrt(a) * cbrt(b)
cbrt(a / b) == cbrt(a) / cbrt(b)
cbrt(a) * cbrt(b) == cbrt(a * b)
cbrt(-a) == -cbrt(a)
abs(a * b) == abs(a) * abs(b)
abs(a / b) == abs(a) / abs(b)
"""

_TRIGONOMETRY = """
sin(-a) == -sin(a)
cos(-a) == cos(a)
tan(-a) == -tan(a)
tan(a) == sin(a) / cos(a)
sin(a) / cos(a) == tan(a)
1 - cos(a) == 2 * (sin(a / 2) * sin(a / 2))
cos(a) - 1 == -2 * (sin(a / 2) * sin(a / 2))
1 + cos(a) == 2 * (cos(a / 2) * cos(a / 2))
1 - cos(a) * cos(a) == sin(a) * sin(a)
1 - sin(a) * sin(a) == cos(a) * cos(a)
cos(a) * cos(a) - sin(a) * sin(a) == cos(2 * a)
1 + tan(a) * tan(a) == 1 / (cos(a) * cos(a))
sin(a) / (1 + cos(a)) == tan(a / 2)
sin(a) * cos(a) == sin(2 * a) / 2
sin(a + b) == sin(a) * cos(b) + cos(a) * sin(b)
sin(a - b) == sin(a) * cos(b) - cos(a) * sin(b)
cos(a + b) == cos(a) * cos(b) - sin(a) * sin(b)
cos(a - b) == cos(a) * cos(b) + sin(a) * sin(b)
tan(a + b) == (tan(a) + tan(b)) / (1 - tan(a) * tan(b))
sin(a) - sin(b) == 2 * (cos((a + b) / 2) * sin((a - b) / 2))
sin(a) + sin(b) == 2 * (sin((a + b) / 2) * cos((a - b) / 2))
cos(a) - cos(b) == -2 * (sin((a + b) / 2) * sin((a - b) / 2))
cos(a) + cos(b) == 2 * (cos((a + b) / 2) * cos((a - b) / 2))
tan(a) - tan(b) == sin(a - b) / (cos(a) * cos(b))
atan(a) - atan(b) == atan2(a - b, 1 + a * b)
acos(a) == 2 * asin(sqrt((1 - a) / 2))
pi / 2 - acos(a) == asin(a)
pi / 2 - asin(a) == acos(a)
pi / 2 - atan(a) == atan2(1, a)
"""

_FIELD = """
a + b == b + a
a * b == b * a
-(a - b) == b - a
a - b == -(b - a)
-a + -b == -(a + b)
(a + b) + c == a + (b + c)
(a + b) - c == a + (b - c)
a + (b - c) == (a + b) - c
(a - b) - c == a - (b + c)
a - (b + c) == (a - b) - c
a - (b - c) == (a - b) + c
(a - b) + c == a - (b - c)
(a * b) * c == a * (b * c)
(a * b) / c == a * (b / c)
a * (b / c) == (a * b) / c
a / (b * c) == (a / b) / c
(a / b) / c == a / (b * c)
a / (b / c) == (a / b) * c
(a / b) * c == a / (b / c) if c != 0
(a * b) / (c * d) == (a / c) * (b / d)
a * b + a == a * (b + 1)
a * b - a == a * (b - 1)
a - a * b == a * (1 - b)
a * a - b * b == (a + b) * (a - b)
a * a - 1 == (a + 1) * (a - 1)
1 - a * a == (1 + a) * (1 - a)
a / b + c / d == (a * d + c * b) / (b * d)
a / b - c / d == (a * d - c * b) / (b * d)
a / b + c == (a + c * b) / b
a / b - c == (a - c * b) / b
c - a / b == (c * b - a) / b
a / (a + b) == 1 / (1 + b / a) if a != 0
"""

_DISTRIBUTING = """
a - b == a + -b
-(a * b) == -a * b
-(a / b) == -a / b
-(a / b) == a / -b
a * (b + c) == a * b + a * c
a * (b - c) == a * b - a * c
(a + b) / c == a / c + b / c
(a - b) / c == a / c - b / c
"""

IDENTITIES = (
    *SIGN_RULES,
    *one_way(_CANCELLING + _LIBRARY_FUNCTIONS + _EXPONENTIALS + _ROOTS + _TRIGONOMETRY + _FIELD),
    *both_ways(_DISTRIBUTING),
)
