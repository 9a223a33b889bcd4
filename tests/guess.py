import gymnasium


class Guess(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(99)

    def __init__(self, key="is_success"):
        self.key = key

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = str(self.np_random.integers(1000))
        return f"Say {self.secret}.", {"admissible_commands": [self.secret]}

    def step(self, action):
        return "Heard.", 0.5, True, False, {self.key: action == self.secret}
