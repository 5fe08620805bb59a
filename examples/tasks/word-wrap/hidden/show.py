import sys

from wrap import wrap

lines = wrap(sys.argv[1], int(sys.argv[2]))
print("|".join(lines) if lines else "no lines")
