"""The `forecasting-tools` side of peer.py. It runs in that package's own virtual environment."""

import asyncio
import logging
import sys
import time

from forecasting_tools import BinaryQuestion, GeneralLlm, TemplateBot

url, count, limit = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
logging.disable(logging.WARNING)
model = GeneralLlm(model="openai/scripted", base_url=url, api_key="none")
bot = TemplateBot(
    predictions_per_research_report=5,
    publish_reports_to_metaculus=False,
    llms=dict.fromkeys(("default", "summarizer", "researcher", "parser"), model),
)
if limit:
    bot._concurrency_limiter = asyncio.Semaphore(limit)
questions = [BinaryQuestion(question_text=f"Will beacon {n} be lit?") for n in range(count)]
start = time.perf_counter()
reports = asyncio.run(bot.forecast_questions(questions))
assert len(reports) == count
print(time.perf_counter() - start)
