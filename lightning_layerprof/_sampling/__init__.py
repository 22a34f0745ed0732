"""The life of a step, in parts that can each be tested alone.

An adapter tells a `Run` what its loop does. The run has a `StepTimer` time every step, asks the `SamplingPolicy`
whether to sample it, has the `Sampler` capture and attribute it, and gives the sample to the `Publisher`. The `Engine`
keeps what outlasts a run.
"""
