-- Joins on strings, outer joins and joins whose keys repeat, on 100 million rows.
CREATE TABLE sales AS
SELECT h % 120000 AS item, h / 7 % 5000 AS amount, arrow_cast(concat('shop-', h / 11 % 3000), 'Utf8View') AS shop
FROM (SELECT value * 2654435761 % 4294967291 AS h FROM range(100000000));

CREATE TABLE shops AS
SELECT arrow_cast(concat('shop-', value), 'Utf8View') AS code, concat('region ', value % 20) AS region, value % 100 AS size
FROM range(2500);

CREATE TABLE items AS SELECT value AS id, concat('kind ', value % 50) AS kind, value % 900 AS price FROM range(100000);

CREATE TABLE tags AS SELECT value * 7 % 20000 AS tagged, concat('tag ', value % 30) AS tag FROM range(50000);

SELECT * FROM bwd_decompose('sales');
SELECT * FROM bwd_decompose('items');
-- String key
SELECT region, sum(amount) FROM sales JOIN shops ON shop = code WHERE size < 80 /* vary */ GROUP BY region;
-- IN over strings
SELECT count(*) FROM sales WHERE shop IN (SELECT code FROM shops WHERE size = 7 /* vary */);
-- Outer join
SELECT kind, sum(amount * price), count(*) FROM sales LEFT JOIN items ON item = id WHERE amount > 10 /* vary */ GROUP BY kind;
-- Two outer joins
SELECT region, kind, sum(amount) FROM sales LEFT JOIN items ON item = id LEFT JOIN shops ON shop = code
WHERE amount > 10 /* vary */ GROUP BY region, kind;
-- Rows without a match
SELECT count(*) FROM sales LEFT JOIN items ON item = id WHERE id IS NULL AND amount > 10 /* vary */;
-- Repeated keys
SELECT tag, sum(amount) FROM sales JOIN tags ON item = tagged WHERE amount > 10 /* vary */ GROUP BY tag;
