"""Every sentence that marking shows, each as one template with named fields."""

# The table.
VARIABLE = "variable"
STEP = "step"
YOURS = "your answer"
CORRECT = "correct"
MARK = "mark"
RIGHT = "right"
WRONG = "wrong"
FIRST_SLIP = "first slip"
FOLLOWS = "follows"
BLANK = "blank"
COMMENT = "{name}: {comment}"

# The summary.
NO_ANSWERS = "There are no answers to mark. Give a dict from the names of variables to their gradients."
ONE_RIGHT = "The answer is right."
ALL_RIGHT = "All {count} answers are right."
SOME_RIGHT = "Right answers: {right} of {count}."
FIRST_AT = "The first slip in the backward pass is at {name}."
FIRST_AT_STEP = "The first slip in the backward pass is at {name}, at step {step}."

# Answers that cannot be compared.
NOT_FILLED = "This answer is not filled in yet."
UNKNOWN_NEAR = "The function has no variable of this name. Did you mean {near}?"
UNKNOWN = "The function has no variable of this name. It has {names}."
NO_GRADIENT = "This is a constant or an index, so it has no gradient."
NOT_NUMBERS = "The answer must be a number, or an array of numbers with rows of equal length."
IS_NAN = "The answer holds NaN, which is never marked as right."
WRONG_STRUCTURE = "The answer must be nested as the variable is, with a gradient for each of {names}."
WRONG_SHAPE = "The answer has the shape {given}, but a gradient has the shape of its variable, {shape}."
WRONG_STEPS = (
    "The answer has the shape {given}, but it needs a gradient for each of the {steps} steps, in the shape "
    "{shape}."
)
WRONG_STEP_SHAPE = "At step {step} the answer has the shape {given}, but the variable has the shape {shape}."
NO_SUCH_STEP = "There is no step {step}. The steps go from {first} to {last}."
NO_STEPS = "This variable has no steps, so its gradient cannot be given as a dict."

# Slips in writing an answer down.
VALUE_GIVEN = "This is the value of {name}, not its gradient."
OPPOSITE_SIGN = "The sign is wrong: this is the negative of the gradient."
TRANSPOSED_ANSWER = "This is the transpose of the gradient. A gradient is laid out as its variable is."
REVERSED_STEPS = "These are the right numbers in reverse order. List the steps from the first to the last."
SHIFTED_STEPS = "These are the right numbers, one step off. The steps are counted from 1."

# Slips in the backward pass.
SIGN = "You get this if the sign is flipped on the way back from {user} to {source}."
SIGN_INSIDE = "You get this if a sign is flipped in the derivative of {user}."
SIGN_OF = "You get this if the gradient of {name} has the wrong sign."
SOFTMAX_SIGN = (
    "You get this with the wrong sign in the gradient of {name}: it is the probability minus 1(y = k), not "
    "plus."
)
MISSING_BRANCH = (
    "You get this if a branch of the sum is missing: {source} is used more than once, and a term that comes "
    "back through {user} is left out."
)
ONE_BRANCH = (
    "You get this if branches of the sum are missing: {source} is used more than once, and only a term that "
    "comes back through {user} is counted."
)
TRANSPOSED_MATRIX = (
    "You get this if the matrix {matrix} is transposed the wrong way when the gradient goes back from {user}."
)
NOT_CARRIED = (
    "You get this if nothing is carried back through time: the gradient of {state} at each step also has a "
    "term from the step after it."
)
ONE_STEP = (
    "You get this from step {step} alone. A weight is shared through time, so its gradient is the sum over "
    "all the steps."
)
FORGOTTEN_SLOPE = "You get this if the local slope of {operation} is left out on the way back from {user}."
FORGOTTEN_FORMULA = "You get this if the local slope of {user} with respect to {source} is left out."
ONLY_SLOPE = (
    "You get this if the local slope of {user} is not multiplied by the gradient of {user}, as the chain "
    "rule requires."
)
AT_ONE_STEP = "The slip is made only at step {step}."
FOLLOWS_FROM = "This only follows from the slip at {name}. Mend that one first."
NEARLY_RIGHT = "This is close, but not close enough. Keep more digits as you work."
UNEXPLAINED = "None of the usual slips gives this answer."
UNSEARCHED = "This backward pass could not be searched in full for the usual slips."
FIRST_ENTRY = "The first entry that differs is {index}: {given} in place of {correct}."
TRUE_NAN = "The true gradient is NaN here, so no answer can be right."
