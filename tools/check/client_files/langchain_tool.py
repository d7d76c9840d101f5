"""A tool round trip through LangChain, whole and streamed. Takes the API's URL and the model."""

import functools
import operator
import sys
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI


@tool
def get_weather(city: Literal["Paris", "Oslo", "Lima"]) -> str:
    """Give the weather in a city."""
    return f"It is sunny in {city}."


url, model = sys.argv[1:]
chat = ChatOpenAI(base_url=url, model=model, api_key="none", temperature=0, max_tokens=48)
# The model is too small to call a tool of its own accord.
caller = chat.bind_tools([get_weather], tool_choice="any", parallel_tool_calls=False)
question = HumanMessage("What is the weather in Paris?")

reply = caller.invoke([question])
(call,) = reply.tool_calls
(streamed,) = functools.reduce(operator.add, caller.stream([question])).tool_calls
assert (streamed["name"], streamed["args"]) == (call["name"], call["args"]), (streamed, call)

answer = chat.invoke([question, reply, get_weather.invoke(call)])
assert answer.content, answer
print(f"called {call['name']}({call['args']}), whole and streamed, and answered after its result")
