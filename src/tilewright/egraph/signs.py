"""What is known of the signs of real numbers, for the conditions of rules."""

from tilewright.egraph.rules import one_way

SIGN_RULES = one_way("""
a >= 0 if a > 0
a <= 0 if a < 0
a != 0 if a > 0
a != 0 if a < 0
pi > 0
exp(a) > 0
cosh(a) > 0
abs(a) >= 0
abs(a) > 0 if a != 0
sqrt(a) >= 0
sqrt(a) > 0 if a > 0
hypot(a, b) >= 0
a * a >= 0
a ** b > 0 if a > 0
a ** b >= 0 if a >= 0
-a > 0 if a < 0
-a < 0 if a > 0
-a != 0 if a != 0
a + b >= 0 if a >= 0 and b >= 0
a + b > 0 if a > 0 and b >= 0
a * b >= 0 if a >= 0 and b >= 0
a * b > 0 if a > 0 and b > 0
a * b != 0 if a != 0 and b != 0
a / b >= 0 if a >= 0 and b >= 0
a / b > 0 if a > 0 and b >= 0
a / b != 0 if a != 0
""")
