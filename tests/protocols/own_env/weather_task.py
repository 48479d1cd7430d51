"""A task for verifiers, with a tool that it serves from a process of its own."""

import verifiers.v1 as vf


class WeatherConfig(vf.ToolsetConfig):
    results: tuple[str, ...] = ()


class WeatherTools(vf.Toolset[WeatherConfig]):
    TOOL_PREFIX = None

    async def setup(self):
        self.results = iter(self.config.results)

    @vf.tool
    def weather(self, city: str) -> str:
        """The weather in a city."""
        return next(self.results)


class WeatherTaskConfig(vf.TaskConfig):
    tools: WeatherConfig = WeatherConfig()


class WeatherTask(vf.Task[vf.TaskData, vf.State, WeatherTaskConfig]):
    @classmethod
    def toolsets(cls, config):
        return [WeatherTools(config.tools)]

    @vf.reward(weight=1.0)
    async def advises_a_coat(self, trace: vf.Trace) -> float:
        return float("coat" in trace.last_reply)


if __name__ == "__main__":
    WeatherTools.run()
