-- Queries 6 and 1, derived from TPC-H, at scale factor 30.
CREATE TABLE lineitem AS
SELECT l_quantity, l_extendedprice, l_discount, l_tax, l_returnflag, l_linestatus, l_shipdate FROM tpch('lineitem', 30);

SELECT * FROM bwd_decompose('lineitem');
-- Q6, all bits
SELECT sum(l_extendedprice * l_discount) AS revenue
FROM lineitem
WHERE l_shipdate >= DATE '1994-01-01' /* vary */ AND l_shipdate < DATE '1995-01-01' /* vary */
  AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24;
-- Q1, all bits
SELECT l_returnflag, l_linestatus, sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
       sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
       sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge,
       avg(l_quantity) AS avg_qty, avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc, count(*) AS count_order
FROM lineitem
WHERE l_shipdate <= DATE '1998-09-02' /* vary */
GROUP BY l_returnflag, l_linestatus
ORDER BY l_returnflag, l_linestatus;

-- Half the bits of the columns that either query reads: 23 of 46 for Q6, and 26 of 53 for Q1.
SELECT * FROM bwd_decompose('lineitem', 'l_shipdate=12, l_discount=4, l_quantity=6, l_extendedprice=1, l_tax=0');
-- Q6, half the bits
SELECT sum(l_extendedprice * l_discount) AS revenue
FROM lineitem
WHERE l_shipdate >= DATE '1994-01-01' /* vary */ AND l_shipdate < DATE '1995-01-01' /* vary */
  AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24;
-- Q1, half the bits
SELECT l_returnflag, l_linestatus, sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
       sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
       sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge,
       avg(l_quantity) AS avg_qty, avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc, count(*) AS count_order
FROM lineitem
WHERE l_shipdate <= DATE '1998-09-02' /* vary */
GROUP BY l_returnflag, l_linestatus
ORDER BY l_returnflag, l_linestatus;

SET bwd.devices = 'none';
-- Q6, no device
SELECT sum(l_extendedprice * l_discount) AS revenue
FROM lineitem
WHERE l_shipdate >= DATE '1994-01-01' /* vary */ AND l_shipdate < DATE '1995-01-01' /* vary */
  AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24;
-- Q1, no device
SELECT l_returnflag, l_linestatus, sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
       sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
       sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge,
       avg(l_quantity) AS avg_qty, avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc, count(*) AS count_order
FROM lineitem
WHERE l_shipdate <= DATE '1998-09-02' /* vary */
GROUP BY l_returnflag, l_linestatus
ORDER BY l_returnflag, l_linestatus;
