-- Filters with arithmetic, functions and scalar subqueries, statistical aggregates and grouping sets, on 30 million rows.
CREATE TABLE t AS
SELECT id, h % 60000 AS x, h / 7 % 100 AS k, h % 1000000000 AS big, h % 100000 / 100.0 AS f, sqrt(h) AS root,
       CAST(h / 3 % 100000 / 100.0 AS DECIMAL(12, 2)) AS price, to_timestamp(1600000000 + h % 100000000) AS ts
FROM (SELECT value AS id, value * 2654435761 % 4294967291 AS h FROM range(30000000));

SELECT * FROM bwd_decompose('t');
-- Sum of two columns
SELECT count(*) FROM t WHERE x + k > 3000 /* vary */;
-- Float against integer
SELECT sum(price) FROM t WHERE f * 20 /* vary */ > x;
-- Remainder
SELECT id FROM t WHERE big % 1000 = 7 /* vary */;
-- Rounded float
SELECT count(*) FROM t WHERE round(f * 1.1) = 700 /* vary */;
-- Truncated timestamp
SELECT count(*) FROM t WHERE date_trunc('month', ts) = '2021-03-01' AND k < 90 /* vary */;
-- Hour of the day
SELECT count(*) FROM t WHERE extract(hour FROM ts) = 7 /* vary */;
-- Top 20 by a sum
SELECT id FROM t ORDER BY x + k, id LIMIT 20 /* vary */;
-- Above the average
SELECT count(*) FROM t WHERE price > (SELECT avg(price) FROM t WHERE k < 50 /* vary */);
-- Rows at the maximum
SELECT id, x, k, big, f, price FROM t WHERE big = (SELECT max(big) FROM t WHERE k < 50 /* vary */);
-- Standard deviation by group
SELECT k, round(stddev(price), 6) FROM t WHERE x > 100 /* vary */ GROUP BY k ORDER BY k;
-- Correlation by group
SELECT k, round(corr(price, root), 6) FROM t WHERE x > 100 /* vary */ GROUP BY k ORDER BY k;
-- Regression line
SELECT round(regr_slope(price, x), 6), round(regr_intercept(price, x), 4) FROM t WHERE k < 90 /* vary */;
-- Geometric mean
SELECT round(exp(avg(ln(root + 1))), 4) FROM t WHERE k < 90 /* vary */;
-- Median and 99th percentile
SELECT median(x), quantile_cont(x, 0.99) FROM t WHERE k < 50 /* vary */;
-- Any and all
SELECT bool_or(x = 7 /* vary */), bool_and(big > 5) FROM t;
-- Sum of doubles with two places
SELECT round(sum(f)) FROM t WHERE k < 90 /* vary */;
-- Sum of rounded doubles
SELECT round(sum(round(root, 1)), -3) FROM t WHERE k < 90 /* vary */;
-- Histogram of doubles
SELECT floor(root / 1000) AS band, count(*) FROM t WHERE k < 90 /* vary */ GROUP BY band ORDER BY band;
-- Rollup
SELECT k, x % 10 AS digit, sum(price) FROM t WHERE x > 100 /* vary */ GROUP BY ROLLUP (k, x % 10) ORDER BY 1, 2;
