import sys

numbers = sorted(sys.argv[1:])
print(f"{float(numbers[len(numbers) // 2]):g}")
