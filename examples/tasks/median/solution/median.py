import sys

numbers = sorted(map(float, sys.argv[1:]))
if not numbers:
    sys.exit(2)
middle = len(numbers) // 2
print(f"{(numbers[middle] + numbers[~middle]) / 2:g}")
