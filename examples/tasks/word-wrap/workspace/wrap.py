def wrap(text, width):
    lines = [""]
    for word in text.split():
        if len(lines[-1]) + len(word) <= width:
            lines[-1] = f"{lines[-1]} {word}".strip()
        else:
            lines.append(word)
    return lines
