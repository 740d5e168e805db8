from absl.testing import absltest

from mlm.text.prose import paragraphs

DOCSTRING = """Sorts the **rows** of a :class:`~Table`, as
    `the manual <https://example.org/sort>`_ explains [1]_.

    Parameters
    ----------
    key : callable or None, which is the default
        Gives the value by which a row is sorted.

    Args:
      reverse: whether the largest row comes first.
      stable (bool): whether equal rows keep their order.

    It can be used in this way::

        for each row in the table do this

    >>> sort(table) if table is not None else other
    a printed result that reads like prose

    ```
    and some more code that reads like prose
    ```

    | a table | with some words in its cells |

    .. note:: Sorting happens in place, on `_rows`.
    """


class ProseTest(absltest.TestCase):
    def test_only_prose_is_kept(self):
        expected = [
            "Sorts the rows of a Table, as the manual explains.",
            "Gives the value by which a row is sorted.",
            "whether the largest row comes first.",
            "whether equal rows keep their order.",
            "It can be used in this way:",
            "Sorting happens in place, on _rows.",
        ]
        self.assertEqual(list(paragraphs(DOCSTRING)), expected)


if __name__ == "__main__":
    absltest.main()
