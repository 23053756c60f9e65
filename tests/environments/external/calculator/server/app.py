"""An OpenEnv environment of tools. A call earns its result, and one that reaches the seed ends the episode."""

from fastmcp import FastMCP
from openenv.core.env_server import MCPEnvironment, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Observation, State


class Calculator(MCPEnvironment):
    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add two numbers."""
            self.total = a + b
            return self.total

        super().__init__(tools)

    def reset(self, seed=None, verb="Reach", **_):
        self.goal, self.total = seed, 0
        return Observation(metadata={"task": f"{verb} {seed}."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if isinstance(action, CallToolAction):
            observation.reward, observation.done = self.total, self.total == self.goal
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = create_app(Calculator, CallToolAction, CallToolObservation)
