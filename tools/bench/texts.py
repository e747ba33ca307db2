"""The requests of the workloads that are in real text. Round n of a benchmark takes the nth of each."""

QUESTIONS = (
    "Why do rivers meander instead of running straight? Explain the process.",
    "Write a short story about a lighthouse keeper who finds an unexpected visitor.",
    "I have to give a talk next week and I am nervous. How should I prepare?",
    "What is the difference between a process and a thread, and when would I use each?",
    "How did the printing press change Europe?",
    "Explain to a teenager how vaccines train the immune system.",
    "Is it better to rent or to buy a home? Discuss both sides.",
    "Describe how to bake a simple loaf of bread, and say why each step matters.",
    "What makes a poem different from prose?",
)

_EDITS = (
    (
        "In this program, rename the variable `total` to `amount`. Give the whole program back.",
        '''def invoice(lines, tax_rate, discount=0.0):
    """Add up an invoice and print each of its lines."""
    total = 0.0
    for name, quantity, price in lines:
        cost = quantity * price
        print(f"{name:<20}{quantity:>4}{cost:>10.2f}")
        total += cost
    if discount:
        total -= total * discount
    tax = round(total * tax_rate, 2)
    print(f"{'Tax':<24}{tax:>10.2f}")
    return total + tax''',
    ),
    (
        "Correct the spelling mistakes in this text, and change nothing else.",
        "The ferry leaves the harbour at seven every morning, wether or not the fog has lifted. Most of its "
        "passengers work on the mainland, and they know each other well enough to sit in silence. In summer "
        "the deck fills with visitors, who photograph the gulls and ask the crew about the wreck near the "
        "northern rocks. The captain has told that story so often that he no longer beleives it himself. By "
        "October the crowds are gone, the cafe closes its shutters, and the island belongs once more to the "
        "people who live there all year.",
    ),
    (
        "In this JSON, change the port to 9090 and the level to debug. Give the whole JSON back.",
        """{
  "service": "orders",
  "server": {"host": "localhost", "port": 8080, "workers": 4},
  "database": {"name": "shop", "user": "reader", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "file": "orders.log", "rotate_daily": true},
  "features": ["search", "reviews", "gift_cards", "wish_lists"],
  "retry": {"attempts": 3, "backoff_seconds": 2}
}""",
    ),
    (
        "Rewrite this notice with Thursday in place of Tuesday. Keep every other word.",
        "The library will be closed on Tuesday while the heating is repaired. Books that are due on that day "
        "may be returned until the end of the week without a fine, and the box beside the main door will be "
        "emptied twice a day. The reading group that meets on Tuesday evening will move to the small hall "
        "behind the post office. If you have reserved a computer or a study room, please call the front desk "
        "to choose another time. We are sorry for the trouble, and we hope to welcome you back to a much "
        "warmer building.",
    ),
    (
        "Replace `var` with `let` in this code. Give the whole code back.",
        """function groupByOwner(tasks) {
  var groups = new Map();
  for (var task of tasks) {
    if (!groups.has(task.owner)) {
      groups.set(task.owner, []);
    }
    groups.get(task.owner).push(task.title);
  }
  var names = Array.from(groups.keys()).sort();
  return names.map((name) => ({ owner: name, titles: groups.get(name) }));
}""",
    ),
    (
        "Change the year in this query to 2025, and the limit to 20. Give the whole query back.",
        """SELECT customers.name, customers.city, COUNT(orders.id) AS order_count, SUM(orders.price) AS spent
FROM customers
JOIN orders ON orders.customer_id = customers.id
WHERE orders.year = 2023 AND orders.status <> 'cancelled'
GROUP BY customers.name, customers.city
HAVING COUNT(orders.id) > 2
ORDER BY spent DESC, customers.name
LIMIT 10;""",
    ),
    (
        "In this recipe, replace butter with olive oil. Give the whole recipe back.",
        """1. Melt the butter in a wide pan over a low flame.
2. Add two sliced onions and a pinch of salt, and cook them until they are soft.
3. Stir in the rice, and let it toast for a minute or two.
4. Pour in hot stock, one ladle at a time, and keep stirring.
5. After twenty minutes, add the peas and the rest of the butter.
6. Take the pan off the heat, cover it, and wait five minutes before serving.""",
    ),
)
EDITS = tuple(f"{request}\n\n{text}" for request, text in _EDITS)
