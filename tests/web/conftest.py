import os

# The Agents SDK uploads traces unless this is set when it is imported.
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
