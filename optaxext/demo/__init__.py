"""A small byte-level Transformer, trained with the public interface alone: `python -m optaxext.demo`.

`data`, `model` and `training` hold the parts that another experiment can reuse.

```python
import optaxext as ox
from optaxext.demo import data, model, training

corpus = data.load_corpus()
graph, params = model.init_model(model.Size(width=16, layers=1))
tx = ox.adafactor(1e-2)
train_step = training.make_train_step(graph, tx)
params, state, loss = train_step(params, tx.init(params), corpus.batch(step=0))
```
"""
