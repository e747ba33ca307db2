"""What an encoder looks up beside each token's id."""

from ringmill.actors.executor.batch import Batch
from ringmill.shm.arrays import Records
from ringmill.shm.compiled import compiled

NO_PADDING_ID = -1


@compiled
def fill_encoder_inputs(batch: Batch, plan: Records, settings: Records, padding_id: int) -> None:
    """Fill the batch's token types, and make its positions the rows of the model's table of them.

    Those count from just after `padding_id`. That token takes its own id as its row, and is not counted.
    """
    entry = 0
    for row in plan:
        second_text = settings[row.slot].second_text
        last_counted = padding_id
        for position in range(row.count):
            batch.token_types[entry] = 1 if 0 < second_text <= position else 0
            if batch.token_ids[entry] == padding_id:
                batch.positions[entry] = padding_id
            else:
                last_counted += 1
                batch.positions[entry] = last_counted
            entry += 1
